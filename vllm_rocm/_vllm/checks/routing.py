"""vLLM's router for groups of experts, against the function that ours replaces."""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router

from vllm_rocm._vllm.checks import TOKEN_COUNTS, Result
from vllm_rocm._vllm.checks.sandbox import sandbox

_EXPERTS = 32
_OPTIONS = {"num_expert_group": 8, "topk_group": 3, "scoring_func": "sigmoid", "routed_scaling_factor": 2.5}
_TOP_K = 4


def results(dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    with sandbox(dtype, device) as box:
        options = _OPTIONS | {"renormalize": True, "e_score_correction_bias": (torch.randn(_EXPERTS) / 8).to(device)}
        router = grouped_topk_router.GroupedTopKRouter(top_k=_TOP_K, global_num_experts=_EXPERTS, **options)
        for n in TOKEN_COUNTS:
            # Logits in fp32 leave no ties, which the two may break differently.
            inputs = box.on_card(box.random(n, 8)), torch.randn(n, _EXPERTS).to(device)
            with box.step(), torch.compiler.set_stance("force_eager"):
                got = router.select_experts(*inputs)
                expected = grouped_topk_router.grouped_topk.theirs(*inputs, topk=_TOP_K, **options)
            yield Result(f"{n} tokens", _by_expert(*got), _by_expert(*expected))


def _by_expert(weights: Tensor, ids: Tensor) -> Tensor:
    """The order of a token's experts is free."""
    return weights.new_zeros(len(weights), _EXPERTS).scatter(1, ids.long(), weights)
