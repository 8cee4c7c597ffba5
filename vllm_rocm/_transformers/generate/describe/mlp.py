"""The second half of a layer: a gated MLP, or a mixture of experts."""

import math
from typing import Any

import torch
from torch import nn

from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp, Routing
from vllm_rocm._decode.blocks.projection import Norm, Projection
from vllm_rocm._decode.forward import Decoder, found_in
from vllm_rocm._ops.gemm.fused_linear import GELU_TANH, SILU, Linear
from vllm_rocm._ops.moe.experts import MOE, NO_SHARED, Experts
from vllm_rocm._ops.moe.routing import SELECT_EXPERTS
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._transformers.generate.describe.leaves import detached, linear_of, projection_of
from vllm_rocm._transformers.layers.experts import AcceleratedExperts, uses_the_interface, why_experts_stay

# What an activation must give for these inputs, in fp32. They are written out, since torch's own may be patched.
_PROBE = torch.linspace(-24, 24, 97, dtype=torch.float32, device="cpu")
_ACTIVATIONS = {
    SILU: _PROBE * _PROBE.sigmoid(),
    GELU_TANH: _PROBE * (1 + ((2 / math.pi) ** 0.5 * (_PROBE + 0.044715 * _PROBE**3)).tanh()) / 2,
}


def gated_mlp(module: Any, norm: Norm | None) -> DenseMlp:
    gate_up = linear_of(module.gate_proj), linear_of(module.up_proj)
    return DenseMlp(Projection.of(gate_up, norm, activation_of(module.act_fn)), projection_of(module.down_proj))


def merged_mlp(module: Any, norm: Norm | None) -> DenseMlp:
    """For a gated MLP whose gate and up are one layer."""
    gate_up = linear_of(module.gate_up_proj)
    if gate_up.weight.m % 16:
        raise UnsupportedError("the MLP's width is not a multiple of 8")
    activation = activation_of(module.activation_fn)
    return DenseMlp(Projection.of([gate_up], norm, activation), projection_of(module.down_proj))


def has_experts(block: Any) -> bool:
    """Some families start with a few dense layers."""
    return "experts" in block._modules


def require_no_jitter(block: Any) -> None:
    if block.training and block.jitter_noise:
        raise UnsupportedError("the router's jitter is on")


def softmax_routing(router: Any, renormalize: bool = True) -> Routing:
    return Routing(None, router.top_k, renormalize=bool(renormalize))


def grouped_sigmoid_routing(router: Any) -> Routing:
    return Routing(
        bias=router.e_score_correction_bias,
        top_k=router.top_k,
        sigmoid=True,
        renormalize=bool(router.norm_topk_prob),
        groups=router.num_group,
        top_groups=router.topk_group,
        scale=float(router.routed_scaling_factor),
    )


def moe_mlp(experts: Any, router: Any, routing: Routing, norm: Norm | None) -> MoeMlp:
    try:
        SELECT_EXPERTS.validate(router.weight.new_empty(0, len(router.weight)), *routing)
    except ValueError as error:
        raise UnsupportedError(str(error)) from None
    return MoeMlp(norm, router.weight.detach(), routing, _experts(experts))


def with_shared_expert(block: MoeMlp, module: Any, gate_layer: Any = None) -> MoeMlp:
    """Every token passes through a shared expert. The sigmoid of `gate_layer` may weigh its result."""
    if not module.down_proj.in_features:  # A config with no shared expert gives one of no width.
        return block
    shared = gated_mlp(module, None)
    block = block._replace(shared=shared)
    if shared.gate_up.activation == block.experts.activation:
        weights = block.experts.as_shared(shared.gate_up.linears, shared.down.linears[0], block.router.shape[1])
        block = block._replace(shared_among_routed=weights or NO_SHARED)
    if gate_layer is None:
        return block
    gate, bias = linear_of(gate_layer)
    if not gate.is_dense or bias is not None or gate.data.dtype != block.router.dtype:
        raise UnsupportedError("the shared expert's gate is quantized, has a bias, or is not of the router's dtype")
    return block._replace(shared_gate=gate.data[0])


def require_expert_kernels(decoder: Decoder, card: Card) -> None:
    """torch's loop over the experts reads the ids on the host, which a graph can't."""
    for moe in found_in(decoder.layers, MoeMlp):
        ids = torch.empty(1, moe.routing.top_k, device="meta")
        route = MOE.decide(card, *moe.experts.arguments(decoder.like[None], ids, ids)).route
        if route.op == TORCH:
            raise UnsupportedError(route.reason)


def _experts(module: Any) -> Experts:
    reason = why_experts_stay(module) if uses_the_interface(module) else "the experts are not transformers' own"
    if reason or not isinstance(module, AcceleratedExperts):
        raise UnsupportedError(reason or "the experts have not been accelerated")
    experts = module.as_values()
    gate_up, down = (Linear(detached(weight), bias if bias is None else bias.detach()) for weight, bias in experts[:2])
    return experts._replace(gate_up=gate_up, down=down, up=experts.up and detached(experts.up))


def activation_of(module: object) -> int:
    if isinstance(module, nn.Module) and not module._parameters and not module._buffers:
        values = module(_PROBE.clone())
        for activation, expected in _ACTIVATIONS.items():
            if torch.dist(values, expected, math.inf) < 1e-5:
                return activation
    raise UnsupportedError(f"the MLP's activation, {type(module).__name__}, is neither SiLU nor GELU's tanh form")
