"""Captures a step in a graph, and replays it."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.trace import Route, withheld

# During a capture, torch's random generator refuses every other thread. So a capture and a draw both hold this.
CAPTURE_LOCK = threading.RLock()


class QueuedStep(NamedTuple):
    """A step's logits, and its calls. Nobody has recorded those yet, since the step may go unused."""

    logits: Tensor
    calls: list[Route]


def run_eagerly(step: Callable[[], Tensor]) -> QueuedStep:
    with withheld() as calls:
        return QueuedStep(step(), calls)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The allocator reuses a block only on the stream that it came from, so all captures share one.

    torch hands out the same few streams in turn. Those of this priority are seldom in anyone else's hands.
    """
    return torch.cuda.Stream(device, priority=-1)


def _destroy(graphs: list[torch.cuda.CUDAGraph], device: torch.device) -> None:
    """On ROCm, a graph's destructor makes its card the current one and synchronises it."""
    if graphs:
        with CAPTURE_LOCK, torch.cuda.device(device):
            graphs.clear()


class Replayer:
    """Holds one graph. The next takes over its memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.has_failed = False  # It then runs each step eagerly.
        self._graphs: list[torch.cuda.CUDAGraph] = []  # A list, so that the finalizer can own the graph.
        self._result: QueuedStep | None = None
        weakref.finalize(self, _destroy, self._graphs, device)

    def invalidate(self) -> None:
        self._result = None

    def run(self, step: Callable[[], Tensor]) -> QueuedStep:
        """`step` must be the same work on the same addresses as at every call since `invalidate`."""
        if torch_internals.count_dispatch_modes():
            return run_eagerly(step)  # The mode would see none of a replay's ops.
        if self._result is None and self._device.type == "cuda" and not self.has_failed:
            self._try_capture(step)
        if self._result is None:
            return run_eagerly(step)
        self._graphs[0].replay()
        return self._result

    def _try_capture(self, step: Callable[[], Tensor]) -> None:
        # The graph that this one replaces may still be running.
        torch.cuda.current_stream(self._device).synchronize()
        with CAPTURE_LOCK, torch.cuda.device(self._device), torch.cuda.stream(_capture_stream(self._device)):
            try:
                # Within a capture, the allocator can neither use the blocks that it has cached nor free them.
                with contextlib.suppress(torch.OutOfMemoryError):
                    self._capture(step)
                if self._result is None:
                    torch.cuda.empty_cache()
                    self._capture(step)
            except (torch.AcceleratorError, torch.OutOfMemoryError) as error:
                self.has_failed = True
                message = f"vllm_rocm: the decode step can't be captured, so it runs eagerly: {error}"
                warnings.warn(message, stacklevel=2)

    def _capture(self, step: Callable[[], Tensor]) -> None:
        """torch.cuda.graph would always empty the allocator's cache, which the next prefill then pays for."""
        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else None
        collects = gc.isenabled()
        gc.disable()  # Collecting another model's graph would end the capture.
        try:
            # The generator's state is made here, and later captures write to it in any mode.
            with torch.inference_mode(False):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = run_eagerly(step)
            finally:
                graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self._graphs[:] = [graph]
        self._result = result
