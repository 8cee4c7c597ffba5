"""What a decoder keeps from one call to the next: its cache, its inputs and its graph."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import StepInputs
from vllm_rocm._decode.cache.paged import KVBuffer
from vllm_rocm._decode.forward import Decoder
from vllm_rocm._decode.replay import Replayer
from vllm_rocm._ops.core.counters import new_counters

# The cache grows by about this much at a time. Each growth costs a capture.
_GROWTH_BYTES = 128 << 20
_MIN_GROWTH = 32
_MAX_GROWTH = 512

# A cache outlives its call only while it takes a small share of the free memory.
_KEPT_SHARE = 1 / 8


class CacheSpec(NamedTuple):
    """What one layer needs of the workspace."""

    kv_buffers: Sequence[Tensor]  # For each, a tensor like those that it will hold.
    limit: int | None  # The window outside which they forget.
    buffers: Sequence[tuple[Sequence[int], torch.dtype]]

    def key(self) -> object:
        return [(like.shape[:2], like.shape[3], like.dtype) for like in self.kv_buffers], self.limit, self.buffers


def leaves_of(value: Any) -> Iterator[Any]:
    for member in value:
        if isinstance(member, tuple):
            yield from leaves_of(member)
        else:
            yield member


def _identity(leaf: Any) -> Any:
    """A graph reads a weight's present values, so only its place and layout must stay the same."""
    return (leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.replayer = Replayer(device)
        self._key: object = None
        self.kv_buffers: list[list[KVBuffer]] = []  # This and the next have an entry for each layer.
        self.buffers: list[list[Tensor]] = []
        self.positions = 0  # That the KV buffers have room for.
        self.inputs: StepInputs | None = None
        self.schedule_row = torch.empty(0)  # The memory of those inputs that change with the position.
        self.counters = torch.empty(0)

    def adapt(self, decoder: Decoder, specs: Sequence[CacheSpec], most: int) -> None:
        """Keeps what suits a call of at most `most` positions."""
        self.replayer.has_failed = False
        key = [*map(_identity, leaves_of(decoder))], [layer.key() for layer in specs], torch.is_inference_mode_enabled()
        if key != self._key or self.positions > 2 * self.room_for(most):
            self.clear()
            self.kv_buffers = [[KVBuffer(like, layer.limit) for like in layer.kv_buffers] for layer in specs]
            self.buffers = [
                [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in layer.buffers]
                for layer in specs
            ]
            self.counters = new_counters(self.device)
            self._key = key
        else:
            self.counters.zero_()  # No call then depends on how an earlier one ended.

    def room_for(self, positions: int) -> int:
        position_bytes = sum(kv.place_bytes for kv_buffers in self.kv_buffers for kv in kv_buffers)
        growth = min(max(_GROWTH_BYTES // max(position_bytes, 1), _MIN_GROWTH), _MAX_GROWTH)
        return -(-positions // growth) * growth

    def grow(self, positions: int) -> None:
        """Each KV buffer must then `reserve` the new `positions`."""
        if positions > self.positions:
            self.forget_inputs()
            self.positions = self.room_for(positions)

    def is_worth_keeping(self) -> bool:
        held = sum(kv.data.nbytes for kv_buffers in self.kv_buffers for kv in kv_buffers)
        held += sum(buffer.nbytes for buffers in self.buffers for buffer in buffers)
        if self.device.type != "cuda":
            return held <= _GROWTH_BYTES
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return held <= _KEPT_SHARE * (torch.cuda.mem_get_info(self.device)[0] + cached)

    def forget_inputs(self) -> None:
        self.replayer.invalidate()
        self.inputs = None

    def clear(self) -> None:
        self.forget_inputs()
        self._key = None
        self.kv_buffers = []
        self.buffers = []
        self.positions = 0
