"""Times GPU work with a cold cache: graph replays that rotate through copies of the inputs."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from vllm_rocm._runtime import cards

MIN_ROTATION_BYTES = 300_000_000
CACHES_PER_ROTATION = 4  # Caches don't evict strictly by age, so a rotation that only just exceeds one still hits.
MAX_COPIES = 200
MIN_CALLS = 8  # A replay's own start-up must be small beside its kernels.

Inputs = TypeVar("Inputs")


def rotation_bytes(card: cards.Card) -> int:
    return max(MIN_ROTATION_BYTES, CACHES_PER_ROTATION * card.arch.cache_mib * 2**20)


def copies_for(nbytes: int, card: cards.Card | None = None) -> int:
    """How many copies of an input keep it out of a card's last-level cache. The default is the current GPU."""
    card = card or cards.gpu(torch.cuda.current_device())
    return min(MAX_COPIES, max(2, math.ceil(rotation_bytes(card) / nbytes)))


def rotation(tensor: Tensor) -> list[Tensor]:
    copies = copies_for(tensor.nbytes, cards.card_of(tensor))
    return [tensor, *(tensor.clone() for _ in range(copies - 1))]


@functools.cache
def _stream_and_pool(device: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph whose memory pool later graphs share: a new pool costs more than most timings."""
    stream = torch.cuda.Stream(device)
    pool_owner = torch.cuda.CUDAGraph()
    with torch.cuda.graph(pool_owner, stream=stream):
        torch.zeros(1, device=device)
    return stream, pool_owner


def microseconds(call: Callable[[Inputs], object], copies: Sequence[Inputs], replays: int = 15) -> float:
    """The median time of one `call`."""
    rounds = math.ceil(MIN_CALLS / len(copies))
    stream, pool_owner = _stream_and_pool(torch.cuda.current_device())
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # The BLAS sets itself up on its first call, which it can't do in a capture. A peer may convert its inputs.
        for inputs in copies:
            call(inputs)
        graph.capture_begin(pool=pool_owner.pool())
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

    def with_iterations(iterations: int) -> float:
        return microseconds(lambda data: torch.ops._vllm_rocm.read_only(data, witness, iterations), flat)

    return min(map(with_iterations, (1, 2, 4, 8)))


def read_rate(device: torch.device) -> float:
    """The bytes a second at which the card reads memory that is not in its cache."""
    data = torch.zeros(rotation_bytes(cards.gpu(device.index)), dtype=torch.uint8, device=device)
    return data.nbytes / read_limit([data]) * 1e6
