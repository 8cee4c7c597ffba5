"""Which op each call went to, and why."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

TORCH = "torch"


@dataclass(frozen=True)
class Route:
    """Where a call went.

    Attributes:
        op: The name of a `torch.ops._rocm_C` op, or "torch" for a fallback.
        reason: Why, in words that may change between releases.
    """

    op: str
    reason: str


class _Traces(threading.local):
    open: tuple[list[Route], ...] = ()


_traces = _Traces()


@contextmanager
def trace() -> Iterator[list[Route]]:
    """A context that records the calls that this thread makes to vllm_rocm's functions. Contexts nest.

    Yields:
        A list that gains a Route at each call. The replay of a captured graph makes no call, and adds none.
    """
    calls: list[Route] = []
    before = _traces.open
    _traces.open = (*before, calls)
    try:
        yield calls
    finally:
        _traces.open = before


def record(route: Route) -> None:
    for calls in _traces.open:
        calls.append(route)


def record_fallback(reason: str) -> None:
    """For code that torch.compile may trace. A compiled graph keeps no record."""
    if not torch.compiler.is_compiling():
        record(Route(TORCH, reason))
