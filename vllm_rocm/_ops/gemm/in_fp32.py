"""A dense product of many tokens whose result stays in fp32, as the logits of a prompt's router must."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_gemm_input, row_alignment
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.gemm.fused_linear import MIXED_LAYOUTS
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNELS = Decision(Route("linear_in_fp32", "the tiled GEMM leaves its sums unrounded"))
_linear_in_fp32 = PRIVATE.linear_in_fp32.default


def _problem(x: Tensor, w: Tensor, bias: Tensor | None, more: Tensor | None) -> _plan.GemmProblem:
    parts = [w] if more is None else [w, more]
    rows = list(map(len, parts))
    plain = _plan.GemmProblem("fused_linear", x.dtype, len(x), sum(rows), x.shape[1], min(map(row_alignment, parts)))
    return plain.fused(rows, [], False, False)


def _empty_result(x: Tensor, w: Tensor, bias: Tensor | None, more: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[0] + (0 if more is None else more.shape[0]), dtype=torch.float32)


class LinearInFp32(Op):
    """The rows of `more` follow those of `w`, and have no bias."""

    name = "linear_in_fp32"
    category = "fused"
    raw_ops = (RawOp(name, _empty_result, is_public=False),)

    def reference(self, x: Tensor, w: Tensor, bias: Tensor | None, more: Tensor | None) -> Tensor:
        y = F.linear(x.float(), w.float(), None if bias is None else bias.float())
        return y if more is None else torch.cat([y, F.linear(x.float(), more.float())], 1)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def route(self, card: Card, x: Tensor, w: Tensor, bias: Tensor | None, more: Tensor | None) -> Decision:
        if any(each is not None and each.dtype != x.dtype for each in (w, bias, more)):
            return to_torch("a weight or the bias is not in x's dtype")
        if (more is not None and more.stride(0) != w.stride(0)) or (bias is not None and not bias.is_contiguous()):
            return to_torch(MIXED_LAYOUTS)
        problem = _problem(x, w, bias, more)
        reason = _plan.gemm_unsupported(card.arch, problem) or _plan.wide_result_unsupported(problem)
        return to_torch(reason) if reason else _KERNELS

    def launch(self, decision: Decision, x: Tensor, *weights: Any) -> Tensor:
        return _linear_in_fp32(as_gemm_input(x), *weights)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return _plan.wide_result_launches(card.arch, _problem(*arguments))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        yield random(33, 72, dtype=dtype), random(18, 72, dtype=dtype), random(18, dtype=dtype), None
        yield random(70, 1024, dtype=dtype), random(70, 1024, dtype=dtype), None, random(1, 1024, dtype=dtype)


LINEAR_IN_FP32 = register(LinearInFp32())
