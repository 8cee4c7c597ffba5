"""Gathers the commands."""

from typing import Annotated

import typer

from vllm_rocm import __version__
from vllm_rocm._cli.commands.bench import bench
from vllm_rocm._cli.commands.check import check
from vllm_rocm._cli.commands.evaluate import evaluate
from vllm_rocm._cli.commands.explain import explain
from vllm_rocm._cli.commands.generate import generate
from vllm_rocm._cli.commands.quantize import quantize
from vllm_rocm._cli.commands.tune import tune

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"vllm-rocm {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """LLM inference kernels for AMD GPUs. Exit codes: 0 done, 1 failed, 2 bad arguments, 130 interrupted."""


for _command in (generate, quantize, evaluate, check, explain, bench, tune):
    app.command()(_command)
