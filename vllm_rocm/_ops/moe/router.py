"""All that lies between a decoder's residual and its experts: the norm, the router's product and the choice."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import MAX_ALIGNMENT, as_gemm_input, as_kernel_floats, row_alignment
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.moe.routing import SELECT_EXPERTS
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import TORCH, Route

_ROUTES = Decision(Route("route_tokens", "the router's last workgroup chooses the experts, unless they are many"))
_route_tokens = PRIVATE.route_tokens.default

Routed = tuple[Tensor, Tensor, Tensor, Tensor]


def _empty_results(x: Tensor, norm_weight: Any, eps: float, offset: float, w: Tensor, *rest: Any) -> Routed:
    _, shared_gate, *choice = rest
    rows = w.shape[0] + (0 if shared_gate is None else 1)  # torch 2.11 can't add a bool to a symbolic size.
    logits = x.new_empty(x.shape[0], rows, dtype=torch.float32)
    return (
        x.new_empty(0 if norm_weight is None else x.shape[0], x.shape[1]),
        logits,
        *SELECT_EXPERTS.fake(logits, *choice),
    )


def _problem(x: Tensor, w: Tensor, shared_gate: Tensor | None, counters: Tensor) -> _plan.RouterProblem:
    return _plan.RouterProblem(x.dtype, w.dtype, len(x), len(w), x.shape[1], shared_gate is not None, len(counters))


class RouteTokens(Op):
    """x after RMSNorm, the router's logits of that in fp32, and the weights and ids that `select_experts` gives them.

    The logit of a shared expert's gate comes last. Without a `norm_weight`, the router takes x as it is, and the first
    result has no rows. A `router_norm_weight` stands in for that weight in the router's own input. `logit_scale`
    multiplies the product, and each chosen weight is multiplied by its expert's scale.
    """

    name = "route_tokens"
    category = "moe"
    mutates = ("counters",)
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, x: Tensor, norm_weight: Tensor | None, eps: float, offset: float, w: Tensor, bias: Tensor | None,
        shared_gate: Tensor | None, choice_bias: Tensor | None, top_k: int, sigmoid: bool, renormalize: bool,
        groups: int, top_groups: int, scale: float, counters: Tensor, router_norm_weight: Tensor | None,
        logit_scale: float, expert_scales: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
        def normed(weight: Tensor | None) -> Tensor:
            if weight is None:
                return x.float()
            return NORM.reference(x.float(), None, weight.float(), eps, offset, 0, False)[0]

        own = normed(norm_weight if router_norm_weight is None else router_norm_weight) * logit_scale
        logits = F.linear(own, w.float(), None if bias is None else bias.float())
        choice = choice_bias, top_k, sigmoid, renormalize, groups, top_groups, scale
        weights, ids = SELECT_EXPERTS.reference(logits, *choice)
        if expert_scales is not None:
            weights = weights * expert_scales[ids].float()
        if shared_gate is not None:
            logits = torch.cat([logits, F.linear(own, shared_gate[None].float())], 1)
        return (
            x.new_empty(0, x.shape[1]) if norm_weight is None else normed(norm_weight).to(x.dtype),
            logits,
            weights,
            ids,
        )

    def fake(self, *arguments: Any) -> Routed:
        return _empty_results(*arguments)

    def route(self, card: Card, x: Tensor, norm_weight: Tensor | None, *rest: Any) -> Decision:
        _, _, w, bias, shared_gate, *choice, counters, router_norm_weight, _, _ = rest
        read = w, norm_weight, shared_gate, router_norm_weight
        if any(rows is not None and row_alignment(rows) < MAX_ALIGNMENT for rows in read):
            return to_torch("the rows of the router or of its norm do not start on 16-byte boundaries")
        if any(v is not None and (v.dtype != w.dtype or not v.is_contiguous()) for v in (bias, shared_gate)):
            return to_torch("the router's bias or shared gate is not a contiguous vector of its weight's dtype")
        if reason := _plan.router_unsupported(_problem(x, w, shared_gate, counters)):
            return to_torch(reason)
        selection = SELECT_EXPERTS.route(card, torch.empty(len(x), len(w), dtype=torch.float32, device="meta"), *choice)
        return selection if selection.route.op == TORCH else _ROUTES

    def launch(self, decision: Decision, x: Tensor, *rest: Any) -> Routed:
        router, (choice_bias, *choice, scales) = rest[:6], rest[6:]
        choice_bias, scales = (None if each is None else as_kernel_floats(each) for each in (choice_bias, scales))
        return _route_tokens(as_gemm_input(x), *router, choice_bias, *choice, scales)

    def planned_launches(self, card: Card, decision: Decision, x: Tensor, *rest: Any) -> list[_plan.PlannedLaunch]:
        _, _, _, w, _, shared_gate, *_, counters, _, _, _ = rest
        return _plan.router_launches(card.arch, _problem(x, w, shared_gate, counters))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        cases = (1, 18, 2880, dtype), (3, 8, 72, torch.float32), (2, 260, 64, dtype), (1, 516, 8, dtype)
        for n, experts, width, weight_dtype in cases:
            norm = None if n == 2 else random(width, dtype=dtype), 1e-6, float(n == 3)
            w = random(experts, width, dtype=weight_dtype) * width**-0.5
            bias = random(experts, dtype=weight_dtype) if n < 3 else None
            shared_gate = random(width, dtype=weight_dtype) if n == 2 else None
            grouped = random(experts, dtype=torch.float32) / 8, 3, True, True, 4, 2, 2.5
            choice = grouped if n == 3 else (None, 4, False, n == 1, 1, 1, 1.0)
            own = (random(width, dtype=dtype), 0.5, random(experts, dtype=dtype)) if n == 1 else (None, 1.0, None)
            yield random(n, width, dtype=dtype), *norm, w, bias, shared_gate, *choice, new_counters("cpu"), *own


ROUTE_TOKENS = register(RouteTokens())
