"""Adds a normalised branch to the residual stream, and normalises that for the next product."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_kernel_floats, with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("add_branch", "one launch for the norms on both sides of the residual's sum"))
_add_branch = PRIVATE.add_branch.default


def _empty_results(residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, next_weight, _, _ = rest
    rows, width = residual.shape
    return residual.new_empty(rows, width), residual.new_empty(0 if next_weight is None else rows, width)


class AddBranch(Op):
    """`(residual + N(branch)) * scale`, and the next norm of that, which has no rows without a `next_weight`.

    With a `second`, the branch is `N(branch) + N(second)`. Those two norms share `eps` and `offset` with the one after.
    """

    name = "add_branch"
    category = "fused"
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, residual: Tensor, branch: Tensor, weight: Tensor, eps: float, offset: float, second: Tensor | None,
        first_weight: Tensor | None, second_weight: Tensor | None, scale: Tensor | None, next_weight: Tensor | None,
        next_eps: float, next_offset: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        def normed(x: Tensor, weight: Tensor | None) -> Tensor:
            return NORM.reference(x.float(), None, weight, eps, offset, 0, False)[0]

        if second is not None:
            branch = normed(branch, first_weight) + normed(second, second_weight)
        total = residual + normed(branch, weight)
        out = (total if scale is None else total * scale).to(residual.dtype)
        if next_weight is None:
            return out, out.new_empty(0, out.shape[1])
        return out, NORM.reference(out, None, next_weight, next_eps, next_offset, 0, False)[0]

    def fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return _empty_results(*arguments)

    def route(self, card: Card, residual: Tensor, *rest: Any) -> Decision:
        reason = _plan.add_branch_unsupported(residual.dtype, *residual.shape)
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> tuple[Tensor, Tensor]:
        *before, scale, next_weight, next_eps, next_offset = arguments
        *before, next_weight = (
            with_aligned_rows(each) if isinstance(each, Tensor) else each for each in (*before, next_weight)
        )
        scale = None if scale is None else as_kernel_floats(scale)
        return _add_branch(*before, scale, next_weight, next_eps, next_offset)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        residual = arguments[0]
        return [_plan.add_branch_launch(card.arch, residual.dtype, *residual.shape)]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for width, has_second, has_next in ((2816, True, True), (72, False, True), (8192, False, False)):
            residual, branch, second = random(3, 2, width, dtype=dtype)
            weight, *others, next_weight = random(4, width, dtype=dtype)
            both = (second, *others, random(1, dtype=dtype)) if has_second else (None,) * 4
            following = next_weight if has_next else None, 0.1, float(has_second)
            yield residual, branch, weight, 1e-6, float(not has_second), *both, *following


ADD_BRANCH = register(AddBranch())
