"""`vllm-rocm generate`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from vllm_rocm._cli.common import Half, Json, Simulate, backends
from vllm_rocm._cli.messages import fail, fail_without, transformers_as_text
from vllm_rocm._runtime.text import printable

if TYPE_CHECKING:
    from vllm_rocm._cli.decoding import Report

ERROR_BOUND = 1.5


def generate(
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: Annotated[str, typer.Option()] = "Explain in two sentences what a GPU is.",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 16,
    dtype: Half = Half.bfloat16,
    int4: Annotated[bool, typer.Option("--int4", help="Quantize the linear layers to 4 bits.")] = False,
    simulate: Simulate = None,
    verify: Annotated[
        bool, typer.Option(help="Also run stock transformers, in this dtype and in fp32, and compare the logits.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Generate text through our kernels: on the GPU, or simulated as gfx1030 and then gfx942 (int4: gfx1151)."""
    chosen = backends(simulate, ["gfx1151"] if int4 else ["gfx1030", "gfx942"])
    try:
        from vllm_rocm._cli import decoding
    except ModuleNotFoundError as error:
        fail_without(error, "generate")

    reports = []
    try:
        with transformers_as_text():
            session = decoding.Session(model, prompt, dtype.dtype, chosen[0].device, int4)
            for backend in chosen:
                if not as_json:
                    typer.echo(f"== {printable(model)}, {dtype.value}{', int4' if int4 else ''}, on {backend.label}")
                reports.append(session.run(backend, max_new_tokens, verify=verify, stream=not as_json))
                if not as_json:
                    _print(reports[-1])
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        fail(f"can't run {model}: {error}")
    if as_json:
        runs = [dataclasses.asdict(report) for report in reports]
        typer.echo(json.dumps({"model": model, "dtype": dtype.value, "runs": runs}, indent=2))
    for report in reports:
        errors = report.logit_error
        if errors and not errors["ours"] <= ERROR_BOUND * errors["stock"]:
            fail(f"on {report.place}, the logits' error is more than {ERROR_BOUND} times stock transformers'")


def _print(report: "Report") -> None:
    rate = f", {report.tokens_per_second:.1f} tokens/s" if report.tokens_per_second else ""
    typer.echo(f"{report.new_tokens} tokens{rate}")
    for phase, counts in (("prefill", report.prefill_calls), ("decode", report.decode_calls)):
        typer.echo(f"{phase} calls: {', '.join(f'{op} {count}' for op, count in counts.items()) or 'none'}")
    for reason, count in report.fallbacks.items():
        typer.echo(f"  {count} went to torch: {reason}")
    typer.echo("\n".join(report.coverage.lines()))
    if error := report.logit_error:
        typer.echo(f"RMS error of the logits against fp32: ours {error['ours']:.4f}, stock {error['stock']:.4f}")
        typer.echo(f"  compared with {report.compared_with}")
    typer.echo()
