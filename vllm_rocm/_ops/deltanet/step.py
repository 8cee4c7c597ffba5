"""The convolution and the gated delta rule in one launch, for sequences of a few tokens."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import aligned_copy, as_int32, as_kernel_floats, row_alignment, with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.deltanet.causal_conv import CAUSAL_CONV
from vllm_rocm._ops.deltanet.delta_rule import DELTA_RULE, NO_NORM, state_alignment
from vllm_rocm._ops.deltanet.sequences import packed
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("delta_rule_step", "one launch for the convolution, the delta rule and any norm"))
_delta_rule_step = PRIVATE.delta_rule_step.default


def _empty_result(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape[0], v.shape[1] * v.shape[2], v.shape[3])


def step_problem(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> _plan.DeltaStepProblem:
    _, _, conv_weight, conv_state, state, _, slots, _, _, z, *_, counters, _ = rest
    tokens, key_heads, group, value_size = v.shape
    conv = _plan.ConvProblem(q.dtype, tokens, len(slots), len(conv_weight), conv_weight.shape[1], conv_state.shape[2])
    heads = key_heads, key_heads * group, q.shape[2], value_size
    delta = _plan.DeltaProblem(q.dtype, state.dtype, tokens, len(slots), *heads, state_alignment(state), z is not None)
    return _plan.DeltaStepProblem(conv, delta, len(counters))


def why_dtypes_differ(*arguments: Any) -> str | None:
    *inputs, _, _, _, _, _, z, norm_weight, _, _, _, _ = arguments
    if any(tensor is not None and tensor.dtype != inputs[0].dtype for tensor in (*inputs, z, norm_weight)):
        return "the projections, the convolution and the norm differ in dtype"
    return None


def kernel_heads(*heads: Tensor) -> list[Tensor]:
    """The kernel reads pairs of channels."""
    return [each if row_alignment(each) >= 4 else aligned_copy(each) for each in heads]


def kernel_parameters(a_log: Tensor, dt_bias: Tensor, *norm: Tensor | None) -> list[Tensor | None]:
    aligned = (part if part is None else with_aligned_rows(part) for part in norm)
    return [as_kernel_floats(a_log), as_kernel_floats(dt_bias), *aligned]


class DeltaRuleStep(Op):
    """`q`, `k` and `v` are the convolution's inputs, in the order of its channels. `v` has the shape of `z`.

    The other arguments are those of `CausalConv` and `DeltaRule`. A trial leaves both states as they were.
    """

    name = "delta_rule_step"
    category = "deltanet"
    mutates = ("conv_state", "state", "counters")
    raw_ops = (RawOp(name, _empty_result, is_public=False),)

    def reference(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, conv_state: Tensor,
        state: Tensor, cu_seqlens: Tensor, slots: Tensor, a_log: Tensor, dt_bias: Tensor, z: Tensor | None,
        norm_weight: Tensor | None, eps: float, sigmoid_gate: bool, counters: Tensor, is_trial: bool,
    ) -> Tensor:  # fmt: skip
        if is_trial:
            conv_state, state = conv_state.clone(), state.clone()
        heads = q, k, v.flatten(1, 2)
        convolved = CAUSAL_CONV.reference(*heads, conv_weight, conv_state, cu_seqlens, slots)
        parts = convolved.split([each.shape[1] * each.shape[2] for each in heads], 1)
        q, k, v = (part.view(each.shape) for part, each in zip(parts, heads, strict=True))
        norm = z, norm_weight, eps, sigmoid_gate
        return DELTA_RULE.reference(q, k, v, a, b, state, cu_seqlens, slots, a_log, dt_bias, *norm)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def why_not(self, *arguments: Any) -> str | None:
        """Why the kernel can't take a call, which two launches may still serve."""
        return why_dtypes_differ(*arguments) or _plan.delta_step_unsupported(step_problem(*arguments))

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = self.why_not(*arguments)
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        *as_they_are, cu_seqlens, slots, a_log, dt_bias, z, norm_weight, eps, sigmoid_gate, counters, is_trial = rest
        sequences = as_int32(cu_seqlens), as_int32(slots)
        parameters = kernel_parameters(a_log, dt_bias, z, norm_weight)
        last = eps, sigmoid_gate, counters, is_trial
        return _delta_rule_step(*kernel_heads(q, k, v), *as_they_are, *sequences, *parameters, *last)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.delta_step_launch(step_problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """The second has no norm, and vLLM's layout of the states. The third is a trial with a sigmoid gate."""
        for key_size, value_size, history, is_trial in ((128, 128, 4, False), (40, 64, 3, False), (40, 64, 3, True)):
            q, k = (random(5, 2, key_size, dtype=dtype) for _ in range(2))
            v, z = (random(5, 2, 3, value_size, dtype=dtype) for _ in range(2))
            a, b = (random(5, 2, 3, dtype=dtype) for _ in range(2))
            channels = 4 * key_size + 6 * value_size
            conv = random(channels, 4, dtype=dtype) / 2, random(3, channels, history, dtype=dtype)
            states = [conv[1], random(3, 6, key_size, value_size, dtype=torch.float32)]
            states = states if history == 4 else [state.mT.contiguous().mT for state in states]
            rates = torch.randn(6) - 3, random(6, dtype=dtype)
            norm = (z, random(value_size, dtype=dtype), 1e-6, is_trial) if history == 4 or is_trial else NO_NORM
            sequences = packed([1, 3, 1], [2, 0, -1])
            yield q, k, v, a, b, conv[0], *states, *sequences, *rates, *norm, new_counters("cpu"), is_trial


DELTA_STEP = register(DeltaRuleStep())
