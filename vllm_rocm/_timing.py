"""Times GPU work with a cold cache: graph replays that rotate through copies of the inputs."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from vllm_rocm._ops import PRIVATE

ROTATION_BYTES = 300_000_000
MOST_COPIES = 200
LEAST_CALLS = 8  # A replay's own start-up must be small beside its kernels.

Inputs = TypeVar("Inputs")


def copies_for(nbytes: int) -> int:
    return min(MOST_COPIES, max(2, math.ceil(ROTATION_BYTES / nbytes)))


def rotation(tensor: Tensor) -> list[Tensor]:
    return [tensor, *(tensor.clone() for _ in range(copies_for(tensor.nbytes) - 1))]


@functools.cache
def _workbench(device: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph whose memory pool later graphs share: a new pool costs more than most timings."""
    stream, keeper = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device=device)
    return stream, keeper


def microseconds(call: Callable[[Inputs], object], copies: Sequence[Inputs], replays: int = 15) -> float:
    """The median time of one `call`."""
    rounds = math.ceil(LEAST_CALLS / len(copies))
    (stream, pool), graph = _workbench(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(copies[0])  # The BLAS sets itself up on its first call, which it can't do in a capture.
        graph.capture_begin(pool=pool.pool())
        try:
            for inputs in list(copies) * rounds:
                call(inputs)
        finally:
            graph.capture_end()
        graph.replay()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
    stream.synchronize()
    times = [events[i].elapsed_time(events[i + 1]) for i in range(replays)]
    return 1000 * statistics.median(times) / (rounds * len(copies))


def read_limit(copies: Sequence[Tensor]) -> float:
    """The time of a kernel that only reads one of these contiguous tensors, at the best of a few grids."""
    witness = torch.zeros(1, dtype=torch.int32, device=copies[0].device)
    flat = [copy.view(-1) for copy in copies]

    def with_rounds(rounds: int) -> float:
        return microseconds(lambda data: PRIVATE.read_only(data, witness, rounds), flat)

    return min(map(with_rounds, (1, 2, 4, 8)))
