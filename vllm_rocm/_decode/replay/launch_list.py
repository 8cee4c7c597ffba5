"""The functions of `csrc/rocm/torch/recording.cpp`, which lend memory to ops and record their launches."""

import itertools
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p

import torch

from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.library import c_function

lend = c_function("lend", None, c_void_p, c_void_p, c_int)
allocation_at = c_function("allocation_at", c_int, c_void_p)
_allocation_bytes = c_function("allocation_bytes", c_int64, c_int)
_new_recording = c_function("new_recording", c_void_p)
_delete_recording = c_function("delete_recording", None, c_void_p)
_record_into = c_function("record_into", c_void_p, c_void_p)
_make_graph = c_function("make_graph", c_char_p, c_void_p)
_start_graph = c_function("start_graph", c_char_p, c_void_p, c_void_p)
_start_launches = c_function("start_launches", c_char_p, c_void_p, c_void_p)


def lend_nothing() -> None:
    lend(None, None, 0)


def allocation_sizes() -> list[int]:
    """The bytes of each allocation that ops have made since `lend`."""
    return list(itertools.takewhile(lambda size: size >= 0, map(_allocation_bytes, itertools.count())))


class LaunchList:
    """The launches that a function would make. They hold addresses, so the caller must keep that memory alive."""

    def __init__(self, device: torch.device, function: Callable[[], object]) -> None:
        self._device = device
        self._recording = _new_recording()
        self.is_graph = False
        # At exit, the GPU's runtime may have gone first.
        weakref.finalize(self, _delete_recording, self._recording).atexit = False
        outer = _record_into(None)
        try:
            _record_into(self._recording)
            function()
        finally:
            _record_into(outer)

    def make_graph(self) -> None:
        """Raises RuntimeError if the runtime can't. The list can then still be started."""
        _raise_if(_make_graph(self._recording))
        self.is_graph = True

    def start(self) -> None:
        """While another list is being recorded, that gets these launches."""
        stream = torch_internals.current_stream_handle(self._device) if self._device.type == "cuda" else None
        _raise_if((_start_graph if self.is_graph else _start_launches)(self._recording, stream))


def _raise_if(failure: bytes | None) -> None:
    if failure is not None:
        raise RuntimeError(failure.decode())
