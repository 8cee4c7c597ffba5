"""A product in which each head has a weight of its own, as latent attention has on both sides of its cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("linear_by_head", "one launch for every head's product"))
_linear_by_head = PRIVATE.linear_by_head.default


def _problem(x: Tensor, w: Tensor) -> _plan.ByHeadProblem:
    return _plan.ByHeadProblem(x.dtype, len(w), len(x), *w.shape[1:])


class LinearByHead(Op):
    """`x` is `[n, heads, k]`, `w` is `[heads, m, k]`, and `out` is `[n, heads, m]`."""

    name = "linear_by_head"
    category = "fused"
    mutates = ("out",)
    raw_ops = (RawOp("linear_by_head", is_public=False),)

    def reference(self, out: Tensor, x: Tensor, w: Tensor) -> None:
        out.copy_(torch.einsum("nhk,hmk->nhm", x.float(), w.float()))

    def route(self, card: Card, out: Tensor, x: Tensor, w: Tensor) -> Decision:
        reason = _plan.by_head_unsupported(_problem(x, w))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, out: Tensor, x: Tensor, w: Tensor) -> None:
        _linear_by_head(out, with_aligned_rows(x), with_aligned_rows(w))

    def planned_launches(
        self, card: Card, decision: Decision, out: Tensor, x: Tensor, w: Tensor
    ) -> list[_plan.PlannedLaunch]:
        return [_plan.by_head_launch(card.arch, _problem(x, w))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for n, heads, m, k in ((1, 3, 512, 128), (19, 2, 70, 520)):
            yield random(n, heads, m, dtype=dtype), random(n, heads, k, dtype=dtype), random(heads, m, k, dtype=dtype)


LINEAR_BY_HEAD = register(LinearByHead())
