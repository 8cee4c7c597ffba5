"""DeepSeek's and GLM's choice of experts by groups, which vLLM leaves to torch.compile on ROCm."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router

from vllm_rocm._ops.routing import select_experts
from vllm_rocm._vllm import hooks, self_check
from vllm_rocm._vllm.policy import Policy

_MAX_EXPERTS = 1024


def grouped_topk(
    theirs: Callable[..., tuple[Tensor, Tensor]], hidden_states: Tensor, gating_output: Tensor, topk: int,
    renormalize: bool, num_expert_group: int = 0, topk_group: int = 0, scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0, e_score_correction_bias: Tensor | None = None, is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    bias = e_score_correction_bias
    if not _is_ours(bias, hidden_states.dtype):
        groups = num_expert_group, topk_group
        return theirs(
            hidden_states,
            gating_output,
            topk,
            renormalize,
            *groups,
            scoring_func,
            routed_scaling_factor,
            bias,
            is_padding,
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


def _is_ours(bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Without a bias, vLLM ranks a group by its best expert, and our kernel by its best two."""
    return bias is not None and len(bias) <= _MAX_EXPERTS and not self_check.why_not("routing", dtype)


def prepare() -> None:
    names = (
        "hidden_states gating_output topk renormalize num_expert_group topk_group scoring_func routed_scaling_factor "
        "e_score_correction_bias is_padding"
    )
    hooks.require_parameters(grouped_topk_router.grouped_topk, names)


def take_over(policy: Policy) -> None:
    """vLLM's routers are no pluggable layers, and this one calls the function by its name."""
    hooks.replace(
        grouped_topk_router, "grouped_topk", functools.partial(grouped_topk, grouped_topk_router.grouped_topk)
    )


def runs(layer: Any, dtype: torch.dtype) -> bool:
    router: Any = getattr(layer, "router", None)
    if type(router) is not grouped_topk_router.GroupedTopKRouter or rocm_aiter_ops.is_fused_moe_enabled():
        return False
    experts = router.global_num_experts
    has_groups = experts > router.num_expert_group and experts % router.num_expert_group == 0
    return has_groups and _is_ours(router.e_score_correction_bias, dtype)
