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


def _empty_results(x: Tensor, norm_weight: Tensor, eps: float, offset: float, w: Tensor, *rest: Any) -> Routed:
    _, shared_gate, *choice = rest
    rows = w.shape[0] + (0 if shared_gate is None else 1)  # torch 2.11 can't add a bool to a symbolic size.
    logits = x.new_empty(x.shape[0], rows, dtype=torch.float32)
    return x.new_empty(x.shape), logits, *SELECT_EXPERTS.fake(logits, *choice)


def _problem(x: Tensor, w: Tensor, shared_gate: Tensor | None, counters: Tensor) -> _plan.RouterProblem:
    return _plan.RouterProblem(x.dtype, w.dtype, len(x), len(w), x.shape[1], shared_gate is not None, len(counters))


class RouteTokens(Op):
    """x after RMSNorm, the router's logits of that in fp32, and the weights and ids that `select_experts` gives them.

    The logit of a shared expert's gate comes last.
    """

    name = "route_tokens"
    category = "moe"
    mutates = ("counters",)
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, x: Tensor, norm_weight: Tensor, eps: float, offset: float, w: Tensor, bias: Tensor | None,
        shared_gate: Tensor | None, choice_bias: Tensor | None, top_k: int, sigmoid: bool, renormalize: bool,
        groups: int, top_groups: int, scale: float, counters: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
        normed, _ = NORM.reference(x.float(), None, norm_weight.float(), eps, offset, 0, False)
        logits = F.linear(normed, w.float(), None if bias is None else bias.float())
        choice = SELECT_EXPERTS.reference(logits, choice_bias, top_k, sigmoid, renormalize, groups, top_groups, scale)
        if shared_gate is not None:
            logits = torch.cat([logits, F.linear(normed, shared_gate[None].float())], 1)
        return normed.to(x.dtype), logits, *choice

    def fake(self, *arguments: Any) -> Routed:
        return _empty_results(*arguments)

    def route(self, card: Card, x: Tensor, norm_weight: Tensor, *rest: Any) -> Decision:
        _, _, w, bias, shared_gate, *choice, counters = rest
        if any(rows is not None and row_alignment(rows) < MAX_ALIGNMENT for rows in (w, norm_weight, shared_gate)):
            return to_torch("the rows of the router or of its norm do not start on 16-byte boundaries")
        if any(v is not None and (v.dtype != w.dtype or not v.is_contiguous()) for v in (bias, shared_gate)):
            return to_torch("the router's bias or shared gate is not a contiguous vector of its weight's dtype")
        if reason := _plan.router_unsupported(_problem(x, w, shared_gate, counters)):
            return to_torch(reason)
        selection = SELECT_EXPERTS.route(card, torch.empty(len(x), len(w), dtype=torch.float32, device="meta"), *choice)
        return selection if selection.route.op == TORCH else _ROUTES

    def launch(self, decision: Decision, x: Tensor, *rest: Any) -> Routed:
        router, (choice_bias, *choice) = rest[:6], rest[6:]
        choice_bias = None if choice_bias is None else as_kernel_floats(choice_bias)
        return _route_tokens(as_gemm_input(x), *router, choice_bias, *choice)

    def planned_launches(self, card: Card, decision: Decision, x: Tensor, *rest: Any) -> list[_plan.PlannedLaunch]:
        _, _, _, w, _, shared_gate, *_, counters = rest
        return _plan.router_launches(card.arch, _problem(x, w, shared_gate, counters))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        cases = (1, 18, 2880, dtype), (3, 8, 72, torch.float32), (2, 260, 64, dtype), (1, 516, 8, dtype)
        for n, experts, width, weight_dtype in cases:
            norm = random(width, dtype=dtype), 1e-6, float(n == 3)
            w = random(experts, width, dtype=weight_dtype) * width**-0.5
            bias = random(experts, dtype=weight_dtype) if n < 3 else None
            shared_gate = random(width, dtype=weight_dtype) if n == 2 else None
            grouped = random(experts, dtype=torch.float32) / 8, 3, True, True, 4, 2, 2.5
            choice = grouped if n == 3 else (None, 4, False, n == 1, 1, 1, 1.0)
            yield random(n, width, dtype=dtype), *norm, w, bias, shared_gate, *choice, new_counters("cpu")


ROUTE_TOKENS = register(RouteTokens())
