"""What a decoder keeps from one call to the next: its cache, its inputs and its graph. It holds no weight."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_rocm._decode.cache import Ring
from vllm_rocm._decode.replay import Replayer
from vllm_rocm._decode.step import Decoder, StepInputs

# The cache grows by about this much at a time. Each growth costs a capture.
_GROWTH_BYTES = 128 << 20
_MIN_GROWTH = 32
_MAX_GROWTH = 512

# A cache outlives its call only while it takes a small share of the free memory.
_KEPT_SHARE = 1 / 8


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
        self.rings: list[tuple[Ring, Ring]] = []  # Each layer's keys and values.
        self.positions = 0  # That the rings have room for.
        self.inputs: StepInputs | None = None
        self.schedule_row = torch.empty(0)  # The memory of those inputs that change with the position.

    def adapt(self, decoder: Decoder, keys: Sequence[Tensor], limits: Sequence[int | None], most: int) -> None:
        """Keeps what suits a call of at most `most` positions. `keys` are each layer's, as the prompt left them."""
        self.replayer.has_failed = False
        shapes = [(len(layer), layer.dtype) for layer in keys]
        key = [*map(_identity, leaves_of(decoder))], shapes, list(limits), torch.is_inference_mode_enabled()
        if key != self._key or self.positions > 2 * self.room_for(most):
            self.clear()
            self.rings = [(Ring(like, limit), Ring(like, limit)) for like, limit in zip(keys, limits, strict=True)]
            self._key = key

    def room_for(self, positions: int) -> int:
        position_bytes = sum(k.place_bytes + v.place_bytes for k, v in self.rings)
        growth = min(max(_GROWTH_BYTES // position_bytes, _MIN_GROWTH), _MAX_GROWTH)
        return -(-positions // growth) * growth

    def grow(self, positions: int) -> None:
        """Each ring must then `reserve` the new `positions`."""
        if positions > self.positions:
            self.forget_inputs()
            self.positions = self.room_for(positions)

    def is_worth_keeping(self) -> bool:
        held = sum(k.data.nbytes + v.data.nbytes for k, v in self.rings)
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
        self.rings = []
        self.positions = 0
