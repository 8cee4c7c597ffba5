"""A step that checks drafts, and so leaves a state after each of its tokens. The layout of the states is vLLM's."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layers import DeltaNetLayer
from vllm_rocm._ops.core.layout import MAX_ALIGNMENT, aligned_copy, as_int32, row_alignment
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.deltanet.delta_rule import NO_NORM
from vllm_rocm._ops.deltanet.sequences import packed
from vllm_rocm._ops.deltanet.step import DELTA_STEP, kernel_heads, kernel_parameters, step_problem, why_dtypes_differ
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.errors import ArgumentError
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("delta_rule_drafts", "one launch for all of a step's drafts, with a state after each"))
_delta_rule_drafts = PRIVATE.delta_rule_drafts.default


def _as_step(out: Tensor, *rest: Any) -> Arguments:
    """The arguments that `DELTA_STEP` has too, in its order."""
    *before, _, a_log, dt_bias, z, norm_weight, eps, sigmoid_gate, counters = rest
    return *before, a_log, dt_bias, z, norm_weight, eps, sigmoid_gate, counters, False


def _problem(*arguments: Any) -> _plan.DeltaDraftProblem:
    *_, slots, _, _, _, _, _, _, _, _ = arguments
    return _plan.DeltaDraftProblem(step_problem(*_as_step(*arguments)), slots.shape[-1])


def why_not_drafts(layer: DeltaNetLayer, drafts: int, dtype: torch.dtype, state_dtype: torch.dtype) -> str | None:
    """Why the kernel can't take such a layer. No other launches can stand in for it."""
    conv = _plan.ConvProblem(dtype, 1, 1, layer.channels, layer.taps, layer.taps - 1 + drafts)
    heads = layer.key_heads, layer.value_heads, layer.key_size, layer.value_size
    delta = _plan.DeltaProblem(dtype, state_dtype, 1, 1, *heads, MAX_ALIGNMENT, False)
    step = _plan.DeltaStepProblem(conv, delta, layer.key_heads)
    return _plan.delta_drafts_unsupported(_plan.DeltaDraftProblem(step, 1 + drafts))


class DeltaRuleDrafts(Op):
    """`DeltaRuleStep` with a row of `slots` for each sequence, and with its result in `out`.

    A sequence starts from the state in column `accepted - 1`, and the state after its token t goes to column t.
    The convolution has only the slot of column 0, with room for `taps - 2 + columns` inputs. Its `taps - 1` earlier
    inputs start at place `accepted - 1`. All but the oldest move to the front, and this step's inputs follow them.

    Slot 0 is padding, like any slot that is not in the states. A sequence that would read such a slot is skipped, and
    its results are zero. `accepted` is clamped to the columns, and a token past the last column stores nothing.
    """

    name = "delta_rule_drafts"
    category = "deltanet"
    mutates = ("out", "conv_state", "state", "counters")
    raw_ops = (RawOp(name, is_public=False),)

    def reference(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor,
        conv_state: Tensor, state: Tensor, cu_seqlens: Tensor, slots: Tensor, accepted: Tensor, a_log: Tensor,
        dt_bias: Tensor, z: Tensor | None, norm_weight: Tensor | None, eps: float, sigmoid_gate: bool, counters: Tensor,
    ) -> None:  # fmt: skip
        out.zero_()
        history, columns = conv_weight.shape[1] - 1, slots.shape[1]
        spans = itertools.pairwise(cu_seqlens.long().clamp(0, len(q)).tolist())
        is_slot = range(1, len(state)).__contains__
        for (first, end), row, count in zip(spans, slots.tolist(), accepted.tolist(), strict=True):
            start = min(max(count, 1), columns) - 1
            if not (is_slot(row[0]) and is_slot(row[start])):
                continue
            window = conv_state[row[0], None, :, start : start + history].clone()
            memory = state[row[start], None].to(torch.promote_types(state.dtype, torch.float32), copy=True)
            for column, t in enumerate(range(first, end)):
                token = q[t, None], k[t, None], v[t, None], a[t, None], b[t, None]
                norm = z if z is None else z[t, None], norm_weight, eps, sigmoid_gate
                rest: Arguments = conv_weight, window, memory, *packed([1], [0]), a_log, dt_bias, *norm, counters, False
                out[t] = DELTA_STEP.reference(*token, *rest)[0]
                if column < columns:
                    conv_state[row[0], :, column : column + history] = window[0]
                    if is_slot(row[column]):
                        state[row[column]] = memory[0]

    def validate(self, *arguments: Any) -> None:
        out, q, _, v, _, _, conv_weight, conv_state, _, cu_seqlens, slots, accepted, *_ = arguments
        if slots.dim() != 2 or slots.shape[1] < 1:
            raise ArgumentError(f"{self.name}: slots has shape {list(slots.shape)}; expected [sequences, columns]")
        sequences, columns = slots.shape
        if conv_state.shape[2] < (inputs := conv_weight.shape[1] - 2 + columns):
            raise ArgumentError(
                f"{self.name}: conv_state holds {conv_state.shape[2]} inputs; expected {inputs} or more"
            )
        check_tensor(self.name, "out", out, (v.shape[0], v.shape[1] * v.shape[2], v.shape[3]), q, floats=True)
        check_tensor(self.name, "slots", slots, slots.shape, q, integers=True)
        check_tensor(self.name, "cu_seqlens", cu_seqlens, (sequences + 1,), q, integers=True)
        check_tensor(self.name, "accepted", accepted, (sequences,), q, integers=True)

    def route(self, card: Card, *arguments: Any) -> Decision:
        out, q, *_ = arguments
        if out.dtype != q.dtype:
            return to_torch("out and the projections differ in dtype")
        reason = why_dtypes_differ(*_as_step(*arguments)) or _plan.delta_drafts_unsupported(_problem(*arguments))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
        *as_they_are, cu_seqlens, slots, accepted, a_log, dt_bias, z, norm_weight, eps, sigmoid_gate, counters = rest
        results = out if row_alignment(out) >= 4 else aligned_copy(out)
        sequences = map(as_int32, (cu_seqlens, slots, accepted))
        parameters = kernel_parameters(a_log, dt_bias, z, norm_weight)
        last = eps, sigmoid_gate, counters
        _delta_rule_drafts(results, *kernel_heads(q, k, v), *as_they_are, *sequences, *parameters, *last)
        if results is not out:
            out.copy_(results)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.delta_drafts_launch(_problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """The first has vLLM's heads and strides. The second has no norm. Their last sequence is padding."""
        for key_size, value_size, is_vllms in ((128, 128, True), (40, 64, False)):
            q, k = (random(6, 2, key_size, dtype=dtype) for _ in range(2))
            v, z = (random(6, 2, 2, value_size, dtype=dtype) for _ in range(2))
            a, b = (random(6, 2, 2, dtype=dtype) for _ in range(2))
            channels = 4 * key_size + 4 * value_size
            conv_weight = random(channels, 4, dtype=dtype) / 2
            states = [random(7, channels, 5, dtype=dtype), random(7, 4, key_size, value_size, dtype=torch.float32)]
            states = [state.mT.contiguous().mT for state in states] if is_vllms else states
            starts, accepted = packed([3, 2, 1], [2, 3, 1])
            slots = torch.tensor([[4, 1, 6], [2, 5, 3], [0, 0, 0]], dtype=torch.int32)
            rates = torch.randn(4) - 3, random(4, dtype=dtype)
            norm = (z, random(value_size, dtype=dtype), 1e-6, False) if is_vllms else NO_NORM
            out = random(6, 4, value_size, dtype=dtype)
            yield out, q, k, v, a, b, conv_weight, *states, starts, slots, accepted, *rates, *norm, new_counters("cpu")


DELTA_DRAFTS = register(DeltaRuleDrafts())
