"""A product that does the first half of the RMSNorm after it. `gemm/block/split_norm.h` says how the halves meet."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_gemm_input
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.gemm.fused_linear import FUSED_LINEAR, NO_ACTIVATION, FusedDecision, Linear, flattened
from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.spec import sample_specs
from vllm_rocm._weights.tiling import TILE_ROWS

_linear_before_norm = PRIVATE.linear_before_norm.default

Results = tuple[Tensor, Tensor, Tensor]


def can_split_norm(weight: PackedWeight, dtype: torch.dtype, columns: int) -> bool:
    """Whether a product with this weight can do either half of a norm over so many columns."""
    layout = WeightLayout.of(weight)
    return not _plan.split_norm_unsupported(layout.problem(layout.traits.fused_op, dtype, 1), columns)


def _as_fused(x: Tensor, residual: Tensor, packing: int, w: Tensor, rows: int, bias: Any, *_: Any) -> Arguments:
    linear = Linear(PackedWeight(packing, w, rows, x.shape[1]), bias)
    return x, None, 0.0, 0.0, NO_ACTIVATION, residual, *flattened([linear])


def first_half_of_norm(y: Tensor, norm_weight: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    weighted = y.float() * ((norm_weight.float() + offset) / _plan.NORM_HEADROOM)
    return weighted.to(y.dtype), y.float().square().unflatten(1, (-1, TILE_ROWS)).sum(2)


def empty_results(y: Tensor) -> Results:
    n, m = y.shape
    return y.new_empty(n, m), y.new_empty(n, m), y.new_empty(n, m // TILE_ROWS, dtype=torch.float32)


def _empty_results(x: Tensor, residual: Tensor, *_: Any) -> Results:
    return empty_results(residual)


class LinearBeforeNorm(Op):
    """`y = residual + x @ weight.T + bias`, and the `x` and `squares` from which `fused_linear` finishes y's norm."""

    name = "linear_before_norm"
    category = "fused"
    dtypes = (torch.bfloat16,)
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, x: Tensor, residual: Tensor, packing: int, w: Tensor, rows: int, bias: Tensor | None,
        norm_weight: Tensor, offset: float,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        y = FUSED_LINEAR.reference(*_as_fused(x, residual, packing, w, rows, bias))
        return y, *first_half_of_norm(y, norm_weight, offset)

    def fake(self, *arguments: Any) -> Results:
        return _empty_results(*arguments)

    def route(self, card: Card, x: Tensor, *rest: Any) -> Decision:
        _, _, _, rows, _, norm_weight, _ = rest
        decision = FUSED_LINEAR.route(card, *_as_fused(x, *rest))
        if not isinstance(decision, FusedDecision):
            return decision
        if norm_weight.dtype != x.dtype:
            return to_torch("the norm's weight is not in x's dtype")
        reason = _plan.split_norm_unsupported(decision.gemm.problem, rows)
        return to_torch(reason) if reason else decision

    def launch(self, decision: FusedDecision, x: Tensor, residual: Tensor, *rest: Any) -> Results:
        *weight, norm_weight, offset = rest
        _, choice = decision.gemm.selector
        tokens = as_gemm_input(x), residual.contiguous()
        return _linear_before_norm(*tokens, *weight, norm_weight.contiguous(), offset, choice)

    def planned_launches(self, card: Card, decision: FusedDecision, *_: Any) -> list[_plan.PlannedLaunch]:
        return decision.gemm.launches(card)

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for spec, n in zip(sample_specs(), (1, 3, 9, 1, 20, 1), strict=True):
            k = spec.fitting(352)
            bias = random(64, dtype=dtype) if n == 3 else None
            tokens = random(n, k, dtype=dtype), random(n, 64, dtype=dtype)
            yield *tokens, *spec.random(64, k, dtype).operands, bias, random(64, dtype=dtype), float(n == 3)


LINEAR_BEFORE_NORM = register(LinearBeforeNorm())
