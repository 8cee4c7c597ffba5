"""`vllm-rocm bench`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import torch
import typer

from vllm_rocm._cli import layers
from vllm_rocm._cli.common import Half, Json, Rows, fail, progress, show
from vllm_rocm._cli.workload import Workload, WrongResult, real_card

_SERIES = {"read_us": "read limit", "ours_us": "vllm_rocm", "torch_us": "torch", "vllm_us": "vLLM"}


def bench(
    config: layers.Config = None,
    shapes: layers.Shapes = None,
    tokens: layers.Tokens = None,
    dtype: Half = Half.bfloat16,
    group: layers.Int4 = 0,
    plot: Annotated[Path | None, typer.Option(help="Also draw the figures into this .png or .svg file.")] = None,
    as_json: Json = False,
) -> None:
    """Time our kernels, torch's, vLLM's if present, and the read limit. The default shapes are Llama-3-8B's."""
    model = layers.gather(config, shapes, layers.LLAMA_3_8B)
    if plot and (plot.suffix.lower() not in (".png", ".svg") or not plot.parent.is_dir()):
        raise typer.BadParameter(f"{plot} is not a .png or .svg file in a folder that exists", param_hint="--plot")
    if plot and importlib.util.find_spec("matplotlib") is None:
        fail("--plot needs matplotlib. In vllm_rocm's checkout, run: pip install '.[plot]'")
    card = real_card("bench")
    rows: Rows = []
    try:
        for m, k, size in progress(
            sorted({(x.m, x.k, layers.group_for(x, group)) for x in model.linears}, key=lambda s: s[0] * s[1]), "Timing"
        ):
            work = Workload(card, m, k, dtype.dtype, size)
            limit = work.read_time()
            for x in map(work.tokens, tokens or [1, 16]):
                theirs = work.vllms(x)
                times = limit, work.time(x, work.ours(x)), work.torch_time(x), theirs and work.time(x, theirs)
                rows.append(
                    {
                        "shape": f"{m} x {k}",
                        "n": len(x),
                        "int4_group": size or None,
                        **dict(zip(_SERIES, times, strict=True)),
                    }
                )
    except (WrongResult, torch.OutOfMemoryError) as error:
        fail(str(error))
    title = f"{card.name}, {dtype.value}"
    show(f"{title}, microseconds", rows, as_json)
    if plot:
        draw(title, rows, plot)


def draw(title: str, rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure

    counts = sorted({row["n"] for row in rows})
    figure = Figure(figsize=(5.5 * len(counts), 4), layout="constrained")
    series = [key for key in _SERIES if key != "read_us" and any(row[key] for row in rows)]
    for axes, n in zip(figure.subplots(1, len(counts), sharey=True, squeeze=False)[0], counts, strict=True):
        shown = [row for row in rows if row["n"] == n]
        for i, key in enumerate(series):
            places = [at + (i + 0.5) * 0.8 / len(series) - 0.4 for at in range(len(shown))]
            shares = [100 * row["read_us"] / row[key] if row[key] else 0 for row in shown]
            axes.bar(places, shares, 0.8 / len(series), label=_SERIES[key], color=("#c8102e", "#8a8d91", "#2a6fb0")[i])
        axes.axhline(100, color="black", linewidth=1, linestyle="--", label=_SERIES["read_us"])
        axes.set_xticks(range(len(shown)), [row["shape"] for row in shown], rotation=30, ha="right")
        axes.set(title=f"{n} token{'s' * (n > 1)}", xlabel="weight, m x k", ylabel="% of the read limit", ylim=(0, 108))
        axes.label_outer()
    figure.suptitle(title, parse_math=False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        fail(f"can't write {path}: {error.strerror}")
