"""`vllm-rocm tune`."""

from statistics import median

import torch
import typer
from torch import Tensor

from vllm_rocm import _tuning
from vllm_rocm._cli import layers
from vllm_rocm._cli.common import Half, Json, Rows, fail, progress, show
from vllm_rocm._cli.workload import Workload, WrongResult, real_card
from vllm_rocm._routing import MAX_TOKENS

# The best of many timings is partly luck, so a winner is timed afresh, and must beat the default by more than noise.
FINALISTS, ROUNDS, LEAST_GAIN = 3, 3, 0.02


def tune(
    config: layers.Config = None,
    shapes: layers.Shapes = None,
    tokens: layers.Tokens = None,
    dtype: Half = Half.bfloat16,
    group: layers.Int4 = 0,
    as_json: Json = False,
) -> None:
    """Time every plan for a model's shapes, and save a table that the dispatcher then follows on this card."""
    model = layers.gather(config, shapes)
    if tokens and max(tokens) > MAX_TOKENS:
        raise typer.BadParameter(f"the kernels take up to {MAX_TOKENS} tokens", param_hint="--tokens")
    counts = sorted({1 << (n - 1).bit_length() for n in tokens or (1, 2, 4, 8, 16, 32)})
    card, path = real_card("tune"), _tuning.path()
    rows: Rows = []
    try:
        _tuning.read(path)  # A table that can't be extended is never overwritten.
        for m, k, size in progress(sorted({(x.m, x.k, layers.group_for(x, group)) for x in model.linears}), "Tuning"):
            work = Workload(card, m, k, dtype.dtype, size)
            for n in counts:
                if found := fastest(work, work.tokens(n)):
                    key = _tuning.call_key(dtype.value, n, m, k, size)
                    _tuning.save(
                        card, {key: found[0]}
                    )  # At once, so that an interrupt loses only the timing under way.
                    rows.append({"call": key, "plan": found[0], "default_us": found[1], "tuned_us": found[2]})
    except KeyboardInterrupt:
        typer.echo(f"vllm-rocm: interrupted; {len(rows)} entries are saved in {path}", err=True)
        raise typer.Exit(130) from None
    except (OSError, ValueError) as error:
        fail(f"can't add to {path}: {error}. Move it away, or name another file in VLLM_ROCM_TUNING.")
    except (WrongResult, torch.OutOfMemoryError) as error:
        fail(str(error))
    show(f"{_tuning.card_key(card)}: saved in {path}", rows, as_json)


def fastest(work: Workload, x: Tensor) -> tuple[str, float, float] | None:
    """The plan to use, the default's time and its own."""
    calls = work.candidates(x)
    if not calls:
        return None
    default = next(iter(calls))
    finalists = dict.fromkeys([default, *sorted(calls, key=lambda name: work.time(x, calls[name], 3))[:FINALISTS]])
    rounds = [{name: work.time(x, calls[name], 7) for name in finalists} for _ in range(ROUNDS)]
    times = {name: median(one[name] for one in rounds) for name in finalists}
    best = min(times, key=lambda name: times[name])
    best = best if times[best] < (1 - LEAST_GAIN) * times[default] else default
    return best, times[default], times[best]
