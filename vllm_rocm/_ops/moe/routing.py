"""The choice of each token's experts."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, LayerCall, Op, register, to_torch
from vllm_rocm._ops.core.layers import ExpertsLayer, Layer
from vllm_rocm._ops.core.layout import (
    as_kernel_floats,
    with_adjacent_elements,
)
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import dtype_name, random
from vllm_rocm._runtime.trace import Route

_SCORINGS = ("softmax", "sigmoid")
_SELECTS = Decision(Route("select_experts", "one launch scores the experts and ranks them"))
_select_experts = PRIVATE.select_experts.default


def select_experts(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts, best first, and weighs them.

    A row's ids are distinct and in range whatever the logits hold. Ties go to the lower id, and NaN comes last.

    Args:
        logits: `[n, E]` floats. The kernel takes up to 1024 experts.
        top_k: How many experts a token gets.
        scoring: "softmax" over all the experts, or "sigmoid".
        renormalize: Divides the chosen scores by their sum.
        bias: `[E]`, which is added to the scores for the choice, and not for the weights.
        groups: The experts form this many runs of equal length. A run's merit is the sum of its two best.
        top_groups: Only the experts of this many best runs can be chosen.
        scale: Multiplies the weights last.

    Returns:
        float32 `weights` and int32 `ids`, both `[n, top_k]`.

    Raises:
        ValueError: if a shape, a dtype, a device or a count does not fit.
    """
    if scoring not in _SCORINGS:
        raise ValueError(f"select_experts: scoring is {scoring!r}; expected 'softmax' or 'sigmoid'")
    top_k, groups, top_groups = (operator.index(count) for count in (top_k, groups, top_groups))
    arguments = logits, bias, top_k, scoring == "sigmoid", bool(renormalize), groups, top_groups, float(scale)
    SELECT_EXPERTS.validate(*arguments)
    return SELECT_EXPERTS(*arguments)


def _best(merits: Tensor, count: int) -> Tensor:
    """Unlike `topk`, a stable sort says which of two equals wins."""
    return merits.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _in_total_order(merits: Tensor) -> Tensor:
    """This leaves room for NaN below every float, and for dropped experts below that."""
    return merits.double().nan_to_num(nan=-2e300, neginf=-1e300, posinf=1e300)


def _empty_choice(logits: Tensor, bias: Any, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


class SelectExperts(Op):
    name = "select_experts"
    category = "moe"
    raw_ops = (RawOp("select_experts", _empty_choice, is_public=False),)

    def reference(
        self, logits: Tensor, bias: Tensor | None, top_k: int, sigmoid: bool, renormalize: bool, groups: int,
        top_groups: int, scale: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        scores = wide.sigmoid() if sigmoid else wide.softmax(-1)
        merits = wide if bias is None and groups == 1 else scores if bias is None else scores + bias
        ordered = _in_total_order(merits.detach())
        if groups > 1:
            size = logits.shape[1] // groups
            members = merits.detach().masked_fill(merits.isnan(), -math.inf).unflatten(1, (groups, size))
            kept = _best(_in_total_order(members.topk(min(size, 2)).values.sum(-1)), top_groups)
            is_dropped = torch.ones_like(members[..., 0], dtype=torch.bool).scatter(1, kept, False)
            ordered = ordered.masked_fill(is_dropped.repeat_interleave(size, 1), -math.inf)
        ids = _best(ordered, top_k)
        weights = scores.gather(1, ids)
        if renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return (weights * scale).float().contiguous(), ids.int().contiguous()

    def fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return _empty_choice(*arguments)

    def validate(self, logits: Tensor, bias: Tensor | None, top_k: int, *rest: Any) -> None:
        _, _, groups, top_groups, _ = rest
        if logits.dim() != 2 or not logits.is_floating_point():
            got = f"{dtype_name(logits.dtype)} {list(logits.shape)}"
            raise ValueError(f"select_experts: logits is {got}; expected [n, E] floats")
        experts = logits.shape[1]
        if bias is not None and (bias.shape != (experts,) or bias.device != logits.device):
            got = f"{list(bias.shape)} on {bias.device}"
            raise ValueError(f"select_experts: bias is {got}; expected [{experts}] on {logits.device}")
        if groups < 1 or experts % groups:
            raise ValueError(f"select_experts: groups is {groups}; expected a divisor of the {experts} experts")
        if not 1 <= top_groups <= groups:
            raise ValueError(f"select_experts: top_groups is {top_groups}; expected 1 to groups = {groups}")
        kept = experts // groups * top_groups
        if not 1 <= top_k <= kept:
            raise ValueError(f"select_experts: top_k is {top_k}; expected 1 to the {kept} experts that can be chosen")

    def route(self, card: Card, logits: Tensor, bias: Tensor | None, top_k: int, *rest: Any) -> Decision:
        _, _, groups, top_groups, _ = rest
        n, experts = logits.shape
        reason = _plan.select_unsupported(_plan.SelectProblem(logits.dtype, n, experts, top_k, groups, top_groups))
        return to_torch(reason) if reason else _SELECTS

    def launch(self, decision: Decision, logits: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        if bias is not None:
            bias = as_kernel_floats(bias)
        return _select_experts(with_adjacent_elements(logits), bias, *rest)

    def planned_launches(self, card: Card, decision: Decision, logits: Tensor, *_: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.select_launch(card.arch, *logits.shape)]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        yield random(3, 128, dtype=dtype), None, 8, False, True, 1, 1, 1.0
        yield random(2, 7, dtype=dtype), None, 2, False, False, 1, 1, 1.0
        yield random(2, 160, dtype=torch.float32), random(160, dtype=torch.float32) / 8, 6, True, True, 8, 3, 2.5

    def layer_call(self, layer: Layer, tokens: int, dtype: torch.dtype, device: str) -> LayerCall | None:
        if not isinstance(layer, ExpertsLayer):
            return None
        logits = random(tokens, layer.experts, dtype=torch.float32, device=device)
        return LayerCall("routing", (logits, None, layer.top_k, False, True, 1, 1, 1.0))


SELECT_EXPERTS = register(SelectExperts())
