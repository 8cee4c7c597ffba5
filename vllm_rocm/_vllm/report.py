"""What the plugin says in vLLM's log.

vLLM sets its log up after it has run the plugins, so lines wait here until a model is loaded.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from vllm_rocm._vllm.hooks import KNOWN_VERSION

# vLLM sets up a handler for its own loggers only.
logger = logging.getLogger("vllm.vllm_rocm")

# The feature whose check is running. The check's layers are not the model's, so nothing is logged about them.
checked: ContextVar[str | None] = ContextVar("checked", default=None)

_waiting: dict[str, int] = {}
_said: set[str] = set()


class DeclinedError(Exception):
    """A feature left a layer or a call of its own check to vLLM, so the check proves nothing."""


def warn(line: str) -> None:
    _waiting[line] = logging.WARNING


def inform(line: str) -> None:
    _waiting[line] = logging.INFO


def say_once(level: int, line: str) -> None:
    """For what happens in a forward pass, after the last flush."""
    if line not in _said:
        _said.add(line)
        logger.log(level, "%s", line)


def leaves(feature: str, reason: str | None) -> bool:
    """Whether there is a reason to leave a layer to vLLM. Many layers share one, and it is logged once."""
    if reason and _is_about_the_model(feature, reason):
        inform(f"vllm_rocm leaves {feature} to vLLM where {reason}.")
    return bool(reason)


@torch.compiler.assume_constant_result  # torch.compile then runs it, where it could not trace it.
def leaves_call(feature: str, reason: str | None) -> bool:
    """Whether there is a reason to leave one call to vLLM."""
    if reason and _is_about_the_model(feature, reason):
        say_once(logging.INFO, f"vllm_rocm leaves calls of {feature} to vLLM where {reason}.")
    return bool(reason)


def _is_about_the_model(feature: str, reason: str) -> bool:
    if checked.get() == feature:
        raise DeclinedError(reason)
    return checked.get() is None


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def skipping_on_error(part: str) -> Iterator[None]:
    """Any exception from a plugin stops the server. The code after this block must leave the part to vLLM."""
    try:
        yield
    except Exception as error:
        if checked.get() == part:
            raise
        warn(f"vllm_rocm skips {part}, which was written for vLLM {KNOWN_VERSION}. {cause_of(error)}")


def flush() -> None:
    for line, level in _waiting.items():
        logger.log(level, "%s", line)
    _waiting.clear()
