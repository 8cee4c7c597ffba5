"""The router and the shared expert around our experts, which take vLLM nine launches for a few tokens, and us three."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.models.qwen4_exp.amd.model import Qwen4ExpSparseMoeBlock

from vllm_rocm._decode.blocks.mlp import RouterScales, Routing
from vllm_rocm._decode.blocks.projection import Projection, has_many_tokens
from vllm_rocm._ops.core.counters import LazyCounters
from vllm_rocm._ops.gemm.fused_linear import SILU, Linear
from vllm_rocm._ops.moe.experts import Shared
from vllm_rocm._ops.moe.router import ROUTE_TOKENS
from vllm_rocm._vllm import self_check, signatures
from vllm_rocm._vllm.flash_next.subclasses import convert_when_built, require_an_eager_model
from vllm_rocm._vllm.linear.dense import vllms_kernel
from vllm_rocm._vllm.moe.experts import OurMethod
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._weights.packed import dense

_NO_NORM = None, 0.0, 0.0


class OurMoeBlock(Qwen4ExpSparseMoeBlock):
    def forward(self, hidden_states: Tensor, already_sequence_parallel: bool = False) -> Tensor:
        x = hidden_states
        experts = self.experts.routed_experts
        # The experts go back to vLLM if it loads or calls them with an option that is new to us.
        is_ours = isinstance(experts.quant_method, OurMethod) and not signatures.is_adapted(experts.quant_method.apply)
        counters = self._counters.on(x.device)
        if has_many_tokens(x) or not is_ours:
            return super().forward(x, already_sequence_parallel)
        router = self.gate.weight.data, None, self.shared_expert_gate.weight.data[0]
        routing = Routing(None, self.experts.router.top_k, renormalize=self.experts.router.renormalize)
        _, logits, weights, ids = ROUTE_TOKENS(x, *_NO_NORM, *router, *routing, counters, *RouterScales())
        # A graph's padding would read experts for nothing. A single token is never worth the launch.
        if len(x) > 1 and (is_padding := get_moe_padding_mask(len(x))) is not None:
            ids.masked_fill_(is_padding[:, None], -1)
        shared = Shared(self._shared_result(x), logits[:, -1])
        return self.experts._maybe_reduce_final_output(experts.quant_method.mix(experts, x, weights, ids, shared), None)

    @functools.cached_property
    def _counters(self) -> LazyCounters:
        return LazyCounters()

    def _shared_result(self, x: Tensor) -> Tensor:
        gate_up, down = (Linear(dense(layer.weight.data)) for layer in _shared_layers(self))
        return Projection.of([down])(Projection.of([gate_up], activation=SILU)(x))


def _shared_layers(block: Any) -> tuple[Any, Any]:
    return block.shared_expert.gate_up_proj, block.shared_expert.down_proj


def _why_not(policy: Policy, block: Any) -> str | None:
    runner = block.experts
    if not isinstance(runner.routed_experts.quant_method, OurMethod):
        return "it keeps the experts"
    if block.shared_expert is None or block.replicate_shared_expert:
        return "the shared expert is missing, or whole on every rank"
    if not all(isinstance(each.quant_method, UnquantizedLinearMethod) for each in (block.gate, *_shared_layers(block))):
        return "the router or the shared expert is quantized"
    weight = block.shared_expert.gate_up_proj.weight.data
    if not policy.prefers_ours and vllms_kernel(weight.new_zeros(1, weight.shape[1]), weight, None):
        return "it has a skinny kernel for the shared expert"
    if runner.do_naive_dispatch_combine or block.is_sequence_parallel or runner.moe_config.pcp_size > 1:
        return "tokens move between ranks"
    if type(runner.router) is not FusedTopKRouter or runner.router.scoring_func != "softmax":
        return f"the router is a {type(runner.router).__name__}, or has no softmax"
    if get_current_vllm_config().aux_output_config.enable_return_routed_experts:
        return "the chosen experts are returned"
    return self_check.why_not("moe_block", block.gate.weight.dtype)


def prepare() -> None:
    require_an_eager_model()
    signatures.adapt_overrides("moe_block", OurMoeBlock, Qwen4ExpSparseMoeBlock)
    signatures.watch_constructor(Qwen4ExpSparseMoeBlock, "vllm_config prefix reduce_results")


def take_over(policy: Policy) -> None:
    convert_when_built("moe_block", Qwen4ExpSparseMoeBlock, OurMoeBlock, functools.partial(_why_not, policy))


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return isinstance(layer, OurMoeBlock)
