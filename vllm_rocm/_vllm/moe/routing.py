"""DeepSeek's and GLM's choice of experts by groups, which vLLM leaves to torch.compile on ROCm."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router

from vllm_rocm._ops.moe.routing import select_experts
from vllm_rocm._vllm import hooks, report, self_check, signatures
from vllm_rocm._vllm.policy import Policy

_MAX_EXPERTS = 1024


def grouped_topk(
    theirs: Callable[..., tuple[Tensor, Tensor]], hidden_states: Tensor, gating_output: Tensor, topk: int,
    renormalize: bool, num_expert_group: int = 0, topk_group: int = 0, scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0, e_score_correction_bias: Tensor | None = None, is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    bias = e_score_correction_bias
    if report.leaves_call("routing", _why_not(bias, hidden_states.dtype)):
        return theirs(
            hidden_states=hidden_states,
            gating_output=gating_output,
            topk=topk,
            renormalize=renormalize,
            num_expert_group=num_expert_group,
            topk_group=topk_group,
            scoring_func=scoring_func,
            routed_scaling_factor=routed_scaling_factor,
            e_score_correction_bias=bias,
            is_padding=is_padding,
        )
    weights, ids = select_experts(
        gating_output,
        topk,
        scoring=scoring_func,
        renormalize=renormalize,
        bias=bias,
        groups=num_expert_group,
        top_groups=topk_group,
        scale=routed_scaling_factor,
    )
    if is_padding is None:
        return weights, ids
    return weights.masked_fill_(is_padding[:, None], 0), ids.masked_fill_(is_padding[:, None], -1)


def _why_not(bias: Tensor | None, dtype: torch.dtype) -> str | None:
    if bias is None:
        return "there is no bias, so it ranks a group by its best expert and not by its best two"
    if len(bias) > _MAX_EXPERTS:
        return f"there are more than {_MAX_EXPERTS} experts"
    return self_check.why_not("routing", dtype)


def prepare() -> None:
    hooks.require_attributes(grouped_topk_router, "grouped_topk GroupedTopKRouter")


def take_over(policy: Policy) -> None:
    """vLLM's routers are no pluggable layers, and this one calls the function by its name."""
    theirs = grouped_topk_router.grouped_topk
    ours = signatures.adapted("routing", functools.partial(grouped_topk, theirs), theirs, theirs)
    vars(ours)["theirs"] = theirs  # The check's reference.
    hooks.replace(grouped_topk_router, "grouped_topk", ours)


def runs(layer: Any, dtype: torch.dtype) -> bool:
    router: Any = getattr(layer, "router", None)
    if type(router) is not grouped_topk_router.GroupedTopKRouter or rocm_aiter_ops.is_fused_moe_enabled():
        return False
    experts = router.global_num_experts
    has_groups = experts > router.num_expert_group and experts % router.num_expert_group == 0
    return has_groups and not _why_not(router.e_score_correction_bias, dtype)
