"""The short convolution in front of the gated delta rule."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._ops.core.definition import Arguments, Decision, LayerCall, Op, register, to_torch
from vllm_rocm._ops.core.layers import DeltaNetLayer, Layer
from vllm_rocm._ops.core.layout import aligned_copy, as_int32, row_alignment
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.deltanet.sequences import check_sequences, live_sequences, packed
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.errors import ArgumentError
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("causal_conv1d", "one launch for the convolution, its SiLU and its state"))
_causal_conv1d = PRIVATE.causal_conv1d.default


def causal_conv1d(x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, slots: Tensor) -> Tensor:
    """Convolves each channel with its own last few inputs, and applies SiLU, for S packed sequences.

    Args:
        x: `[tokens, C]`. The kernel takes float16 and bfloat16, and an even C.
        weight: `[C, W]` or `[C, 1, W]`, oldest tap first. The kernel takes up to 4 taps, in x's dtype.
        state: A `[slots, C, L]` view with any strides, where L is at least W - 1. It holds a sequence's last L inputs,
            newest last, and is updated in place. A new sequence needs zeros.
        cu_seqlens: `[S + 1]` integers, the first token of each sequence and then their total.
        slots: `[S]` distinct integers. A sequence whose slot is negative, or not in `state`, is skipped.

    Returns:
        `[tokens, C]` in x's dtype. The rows of a skipped sequence, or of none, are zero.

    Raises:
        ValueError: if a shape, dtype or device does not fit. It is a RuntimeError too.
    """
    if x.dim() != 2:
        raise ArgumentError(f"causal_conv1d: x has shape {list(x.shape)}; expected [tokens, channels]")
    weight = weight.squeeze(1) if weight.dim() == 3 else weight
    arguments = x[:, None], None, None, weight, state, cu_seqlens, slots
    CAUSAL_CONV.validate(*arguments)
    return CAUSAL_CONV(*arguments)


def _empty_result(x: Tensor, x1: Any, x2: Any, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _problem(x: Tensor, x1: Any, x2: Any, weight: Tensor, state: Tensor, _: Any, slots: Tensor) -> _plan.ConvProblem:
    return _plan.ConvProblem(x.dtype, len(x), len(slots), len(weight), weight.shape[1], state.shape[2])


class CausalConv(Op):
    """The channels are those of `x`, `x1` and `x2` in turn, each `[tokens, groups, width]`."""

    name = "causal_conv1d"
    category = "deltanet"
    mutates = ("state",)
    raw_ops = (RawOp("causal_conv1d", _empty_result, is_public=False),)

    def reference(
        self, x: Tensor, x1: Tensor | None, x2: Tensor | None, weight: Tensor, state: Tensor, cu_seqlens: Tensor,
        slots: Tensor,
    ) -> Tensor:  # fmt: skip
        wide = torch.promote_types(x.dtype, torch.float32)
        inputs = torch.cat([part.flatten(1) for part in (x, x1, x2) if part is not None], 1).to(wide)
        out = torch.zeros_like(inputs)
        for tokens, slot in live_sequences(len(x), state, cu_seqlens, slots):
            history = torch.cat([state[slot].T.to(wide), inputs[tokens.start : tokens.stop]])
            windows = history.unfold(0, weight.shape[1], 1)[-len(tokens) :]
            out[tokens.start : tokens.stop] = F.silu((windows * weight).sum(-1))
            state[slot] = history[len(tokens) :].T
        return out.to(x.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def validate(self, x: Tensor, x1: Tensor | None, x2: Tensor | None, *rest: Tensor) -> None:
        weight, state, cu_seqlens, slots = rest
        channels = sum(part.shape[1] * part.shape[2] for part in (x, x1, x2) if part is not None)
        if weight.dim() != 2 or weight.shape[1] < 1:
            raise ArgumentError(f"{self.name}: weight has shape {list(weight.shape)}; expected [{channels}, taps]")
        if state.dim() != 3 or state.shape[2] < weight.shape[1] - 1:
            expected = f"[slots, {channels}, {weight.shape[1] - 1} or more]"
            raise ArgumentError(f"{self.name}: state has shape {list(state.shape)}; expected {expected}")
        check_tensor(self.name, "x", x, x.shape, x, floats=True)
        check_tensor(self.name, "weight", weight, (channels, weight.shape[1]), x, floats=True)
        check_tensor(self.name, "state", state, (state.shape[0], channels, state.shape[2]), x, floats=True)
        check_sequences(self.name, x, cu_seqlens, slots)

    def route(self, card: Card, *arguments: Any) -> Decision:
        x, _, _, weight, state, *_ = arguments
        if not x.dtype == weight.dtype == state.dtype:
            return to_torch("x, the weight and the state differ in dtype")
        reason = _plan.conv_unsupported(_problem(*arguments))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> Tensor:
        *parts, weight, state, cu_seqlens, slots = arguments
        # The kernel reads pairs of channels.
        parts = [part if part is None or row_alignment(part) >= 4 else aligned_copy(part) for part in parts]
        return _causal_conv1d(*parts, weight, state, as_int32(cu_seqlens), as_int32(slots))

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.conv_launch(_problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """The second has three parts, and vLLM's layout of the state."""
        sequences = packed([1, 37, 2, 3], [2, 0, -1, 3])
        x = random(43, 1, 300, dtype=dtype)
        yield x, None, None, random(300, 4, dtype=dtype), random(4, 300, 4, dtype=dtype), *sequences
        parts = (random(43, 2, width, dtype=dtype) for width in (8, 8, 16))
        yield *parts, random(64, 4, dtype=dtype), random(4, 3, 64, dtype=dtype).transpose(1, 2), *sequences

    def layer_call(self, layer: Layer, tokens: int, dtype: torch.dtype, device: str) -> LayerCall | None:
        if not isinstance(layer, DeltaNetLayer):
            return None
        shapes = (tokens, 1, layer.channels), (layer.channels, layer.taps), (1, layer.channels, layer.taps)
        x, weight, state = (random(*shape, dtype=dtype, device=device) for shape in shapes)
        return LayerCall("convolution", (x, None, None, weight, state, *packed([tokens], [0], device)))


CAUSAL_CONV = register(CausalConv())
