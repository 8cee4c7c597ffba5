"""The n-gram layer's causal convolution, whose taps lie several tokens apart, and its state."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_int32, with_adjacent_elements
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.deltanet.sequences import check_sequences, live_sequences, packed
from vllm_rocm._ops.hyper.streams import why_dtypes_differ, widened
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.errors import ArgumentError
from vllm_rocm._runtime.trace import Route

_CONV_KERNEL = Decision(Route("dilated_conv", "one launch for the convolution, its state and the residual"))
_ADVANCE_KERNEL = Decision(Route("advance_conv", "one launch moves every sequence's inputs into its state"))
_dilated_conv = PRIVATE.dilated_conv.default
_advance_conv = PRIVATE.advance_conv.default


def _empty_result(inputs: Tensor, *_: Any) -> Tensor:
    return inputs.new_empty(inputs.shape)


def _check_state(op: str, inputs: Tensor, state: Tensor, cu_seqlens: Tensor, slots: Tensor) -> None:
    if inputs.dim() != 2 or state.dim() != 3:
        shapes = f"{list(inputs.shape)} and {list(state.shape)}"
        raise ArgumentError(f"{op}: inputs and state have shapes {shapes}; expected two and three dimensions")
    check_tensor(op, "state", state, (state.shape[0], inputs.shape[1], state.shape[2]), inputs, floats=True)
    check_sequences(op, inputs, cu_seqlens, slots)


def _problem(op: str, *tensors: Tensor, has_result: bool) -> _plan.DilatedConvProblem:
    _check_state(op, *tensors)
    inputs, state, _, slots = tensors
    return _plan.DilatedConvProblem(inputs.dtype, len(inputs), len(slots), inputs.shape[1], state.shape[2], has_result)


def _histories(inputs: Tensor, state: Tensor, *sequences: Tensor) -> Iterator[tuple[slice, int, Tensor]]:
    """Each live sequence's tokens, its slot, and its inputs after those of its state."""
    for tokens, slot in live_sequences(len(inputs), state, *sequences):
        rows = slice(tokens.start, tokens.stop)
        yield rows, slot, torch.cat([state[slot].T, inputs[rows]])


class AdvanceConv(Op):
    """Appends each sequence's `inputs` to its state, from which as many of the oldest drop out.

    `inputs` is `[tokens, channels]`, and `state` a `[slots, channels, history]` view with any strides, newest last.
    A sequence whose slot is negative, or not in the state, is skipped.
    """

    name = "advance_conv"
    category = "streams"
    mutates = ("state",)
    raw_ops = (RawOp(name, is_public=False),)

    def reference(self, inputs: Tensor, state: Tensor, cu_seqlens: Tensor, slots: Tensor) -> None:
        for rows, slot, history in _histories(inputs, state, cu_seqlens, slots):
            state[slot] = history[rows.stop - rows.start :].T

    def validate(self, *arguments: Any) -> None:
        _check_state(self.name, *arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        problem = _problem(self.name, *arguments, has_result=False)
        reason = why_dtypes_differ(arguments[:2]) or _plan.dilated_conv_unsupported(problem)
        return to_torch(reason) if reason else _ADVANCE_KERNEL

    def launch(self, decision: Decision, inputs: Tensor, state: Tensor, *sequences: Tensor) -> None:
        _advance_conv(with_adjacent_elements(inputs), state, *map(as_int32, sequences))

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.dilated_conv_launch(_problem(self.name, *arguments, has_result=False))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        yield random(17, 136, dtype=dtype), random(4, 136, 9, dtype=dtype), *packed([1, 11, 2, 3], [2, 0, -1, 3])


class DilatedConv(Op):
    """`x + gated + silu(conv(inputs))`, where each channel is convolved with its own earlier inputs.

    `weight` is `[channels, taps]`, oldest tap first, and the state has a history of `(taps - 1) * dilation`. It is
    advanced as by `AdvanceConv`, unless this is a trial. The rows of a skipped sequence, or of none, are `x + gated`.
    """

    name = "dilated_conv"
    category = "streams"
    mutates = ("state",)
    raw_ops = (RawOp(name, _empty_result, is_public=False),)

    def reference(
        self, inputs: Tensor, gated: Tensor, x: Tensor | None, weight: Tensor, dilation: int, state: Tensor,
        cu_seqlens: Tensor, slots: Tensor, is_trial: bool,
    ) -> Tensor:  # fmt: skip
        out = widened(gated).clone()
        for rows, _, history in _histories(inputs, state, cu_seqlens, slots):
            taps = widened(history).unfold(0, state.shape[2] + 1, 1)[:, :, ::dilation]
            out[rows] += F.silu((taps * weight).sum(2))
        if not is_trial:
            ADVANCE_CONV.reference(inputs, state, cu_seqlens, slots)
        return (out if x is None else out + x).to(inputs.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def validate(self, *arguments: Any) -> None:
        inputs, gated, x, weight, dilation, state, cu_seqlens, slots, _ = arguments
        _check_state(self.name, inputs, state, cu_seqlens, slots)
        for name, rows in (("gated", gated), ("x", gated if x is None else x)):
            check_tensor(self.name, name, rows, inputs.shape, inputs, floats=True)
        if dilation < 1 or state.shape[2] % dilation:
            raise ArgumentError(f"{self.name}: dilation is {dilation}; expected it to divide {state.shape[2]} inputs")
        taps = state.shape[2] // dilation + 1
        check_tensor(self.name, "weight", weight, (inputs.shape[1], taps), inputs, floats=True)

    def route(self, card: Card, *arguments: Any) -> Decision:
        inputs, gated, x, weight, _, state, cu_seqlens, slots, _ = arguments
        problem = _problem(self.name, inputs, state, cu_seqlens, slots, has_result=True)
        reason = why_dtypes_differ([inputs, gated, x, weight, state]) or _plan.dilated_conv_unsupported(problem)
        return to_torch(reason) if reason else _CONV_KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> Tensor:
        *given, weight, dilation, state, cu_seqlens, slots, is_trial = arguments
        rows = (each if each is None else with_adjacent_elements(each) for each in given)
        return _dilated_conv(*rows, weight, dilation, state, as_int32(cu_seqlens), as_int32(slots), is_trial)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        inputs, *_, state, cu_seqlens, slots, _ = arguments
        return [_plan.dilated_conv_launch(_problem(self.name, inputs, state, cu_seqlens, slots, has_result=True))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """The last rows belong to no sequence. The second is a trial without `x`, on vLLM's layout of the state."""
        inputs, gated, x = (random(22, 136, dtype=dtype) for _ in range(3))
        sequences = packed([1, 14, 2, 3], [2, 0, -1, 3])
        yield inputs, gated, x, random(136, 4, dtype=dtype), 3, random(4, 136, 9, dtype=dtype), *sequences, False
        yield inputs, gated, None, random(136, 2, dtype=dtype), 2, random(4, 2, 136, dtype=dtype).mT, *sequences, True


ADVANCE_CONV = register(AdvanceConv())
DILATED_CONV = register(DilatedConv())
