"""The work around products that could not share a launch: their order, the gate and the residual."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import MAX_ALIGNMENT, row_alignment, with_adjacent_elements
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.gemm.fused_linear import GELU_TANH, MAX_PARTS, NO_ACTIVATION, SILU, activated
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("join_products", "one launch for the order of the columns, the gate and the residual"))
_join_products = PRIVATE.join_products.default


def joined(parts: Sequence[Tensor], activation: int = NO_ACTIVATION, residual: Tensor | None = None) -> Tensor:
    """With an activation, the parts are the gate and up, or one that holds both."""
    if len(parts) == 1 and activation:
        parts = parts[0].chunk(2, 1)
    if len(parts) == 1 and residual is None:
        return parts[0]
    return JOIN_PRODUCTS(*parts, *[None] * (MAX_PARTS - len(parts)), activation, residual, None)


def in_order(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else JOIN_PRODUCTS(x, None, None, None, NO_ACTIVATION, None, order)


def _problem(*arguments: Any) -> _plan.JoinProblem:
    *given, activation, residual, order = arguments
    parts = [part for part in given if part is not None]
    rows = parts if residual is None else [*parts, residual]
    aligned = order is None and all(row_alignment(each) == MAX_ALIGNMENT and not each.shape[1] % 8 for each in rows)
    return _plan.JoinProblem(parts[0].dtype, len(parts[0]), _columns(parts, activation), aligned)


def _columns(parts: Sequence[Any], activation: int) -> int:
    return sum(part.shape[1] for part in (parts[:1] if activation else parts) if part is not None)


def _empty_result(*arguments: Any) -> Tensor:
    *parts, activation, _, _ = arguments
    return parts[0].new_empty(parts[0].shape[0], _columns(parts, activation))


class JoinProducts(Op):
    """`residual + activated(cat(parts))[:, order]`. Only the first part is required."""

    name = "join_products"
    category = "fused"
    raw_ops = (RawOp(name, _empty_result, is_public=False),)

    def reference(
        self, part0: Tensor, part1: Tensor | None, part2: Tensor | None, part3: Tensor | None, activation: int,
        residual: Tensor | None, order: Tensor | None,
    ) -> Tensor:  # fmt: skip
        y = activated(
            torch.cat([part for part in (part0, part1, part2, part3) if part is not None], 1).float(), activation
        )
        y = y if order is None else y.index_select(1, order)
        return (y if residual is None else y + residual).to(part0.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = _plan.join_unsupported(_problem(*arguments))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> Tensor:
        *given, activation, residual, order = arguments
        parts = (part if part is None else with_adjacent_elements(part) for part in given)
        return _join_products(*parts, activation, residual if residual is None else residual.contiguous(), order)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.join_launch(_problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for widths, activation in (((2056, 2056), SILU), ((13, 13), GELU_TANH), ((16, 8, 24, 8), 0), ((300, 5, 2), 0)):
            parts: list[Any] = [random(3, width, dtype=dtype) for width in widths]
            residual = random(3, _columns(parts, activation), dtype=dtype) if activation != SILU else None
            yield *parts, *[None] * (MAX_PARTS - len(parts)), activation, residual, None
        yield random(2, 264, dtype=dtype), None, None, None, NO_ACTIVATION, None, torch.randperm(264).int()


JOIN_PRODUCTS = register(JoinProducts())
