"""Gathers the commands."""

import typer

from vllm_rocm._cli.generate import generate

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _root() -> None:
    """LLM inference kernels for AMD GPUs. Exit codes: 0 done, 1 failed, 2 bad arguments."""


app.command()(generate)
