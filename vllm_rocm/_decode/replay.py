"""Captures a step in a graph, and replays it."""

import functools
import gc
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._runtime.trace import Route, withheld

# During a capture, torch's random generator refuses every other thread. So a capture and a draw both hold this.
CAPTURE_LOCK = threading.RLock()


class Queued(NamedTuple):
    """A step's logits, and its calls. Nobody has recorded those yet, since the step may go unused."""

    logits: Tensor
    calls: list[Route]


def run_eagerly(step: Callable[[], Tensor]) -> Queued:
    with withheld() as calls:
        return Queued(step(), calls)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The allocator reuses a block only on the stream that it came from, so all captures share one.

    torch hands out the same few streams in turn. Those of this priority are seldom in anyone else's hands.
    """
    return torch.cuda.Stream(device, priority=-1)


class Replayer:
    """Holds one graph. The next takes over its memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._can_capture = device.type == "cuda"
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: Queued | None = None

    def invalidate(self) -> None:
        self._result = None

    def run(self, step: Callable[[], Tensor]) -> Queued:
        """`step` must be the same work on the same addresses as at every call since `invalidate`."""
        if self._result is None and self._can_capture:
            self._try_capture(step)
        if self._graph is None or self._result is None:
            return run_eagerly(step)
        self._graph.replay()
        return self._result

    def _try_capture(self, step: Callable[[], Tensor]) -> None:
        # The graph that this one replaces may still be running.
        torch.cuda.current_stream(self._device).synchronize()
        try:
            with CAPTURE_LOCK, torch.cuda.device(self._device), torch.cuda.stream(_capture_stream(self._device)):
                self._capture(step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._can_capture = False
            warnings.warn(f"vllm_rocm: the decode step can't be captured, so it runs eagerly: {error}", stacklevel=2)

    def _capture(self, step: Callable[[], Tensor]) -> None:
        """torch.cuda.graph would also empty the allocator's cache, which costs the next prefill far more than this."""
        graph = torch.cuda.CUDAGraph()
        collects = gc.isenabled()
        gc.disable()  # Collecting another model's graph would end the capture.
        try:
            # The generator's state is made here, and later captures write to it in any mode.
            with torch.inference_mode(False):
                graph.capture_begin(pool=self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
            try:
                result = run_eagerly(step)
            finally:
                graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self._graph = graph
        self._result = result
