"""What the commands say on stderr. Text that came from a file or an argument stays text."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from vllm_rocm._runtime.text import one_line, printable


def notice(message: object) -> None:
    typer.echo(f"vllm-rocm: {one_line(message)}", err=True)


def fail(message: str) -> NoReturn:
    notice(message)
    raise typer.Exit(1)


def fail_without(error: ModuleNotFoundError, what: str) -> NoReturn:
    fail(f"{what} needs {error.name}. In vllm_rocm's checkout, run: pip install '.[transformers]'")


def bad_parameter(message: str, option: str | None = None) -> typer.BadParameter:
    return typer.BadParameter(one_line(message), param_hint=option)


@contextmanager
def transformers_as_text() -> Iterator[None]:
    """transformers' logs and warnings quote what a checkpoint's files hold."""
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.name.startswith("transformers"):
            record.msg = printable(record.getMessage(), keep="\n")
            record.args = ()
        return record

    logging.setLogRecordFactory(make_printable_record)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notice(str(message).removeprefix("vllm_rocm: "))
            yield
    finally:
        logging.setLogRecordFactory(make_record)
