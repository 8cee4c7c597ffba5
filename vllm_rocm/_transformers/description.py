"""The way from a model's modules to the fused decoder's description of it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm_rocm._decode import projection
from vllm_rocm._decode.mlp import DenseMlp, Mixture, Selection
from vllm_rocm._decode.projection import Linear, Projection
from vllm_rocm._decode.step import Attention, Decoder, Layer
from vllm_rocm._ops.eligibility import card_for
from vllm_rocm._ops.fused_linear import GELU_TANH, SILU, Part
from vllm_rocm._ops.moe import MOE, Experts
from vllm_rocm._ops.moe_reference import Stack
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._transformers.attention import bind, why_not_heads, why_not_stock
from vllm_rocm._transformers.attention_choice import previous_name
from vllm_rocm._transformers.experts import AcceleratedExperts, uses_the_interface, why_experts_stay
from vllm_rocm._transformers.families import Family, rope_layer_types
from vllm_rocm._transformers.linears import QuantizedLinear, why_linear_stays
from vllm_rocm._transformers.norms import OffsetNorm, PlainNorm, epsilon_of
from vllm_rocm._weights.int4 import Int4Tensors

# What an activation must give for these inputs, in fp32. They are written out, since torch's own may be patched.
_PROBE = torch.linspace(-24, 24, 97, dtype=torch.float32, device="cpu")
_ACTIVATIONS = {
    SILU: _PROBE * _PROBE.sigmoid(),
    GELU_TANH: _PROBE * (1 + ((2 / math.pi) ** 0.5 * (_PROBE + 0.044715 * _PROBE**3)).tanh()) / 2,
}


def describe(model: Any, family: Family) -> Decoder:
    """Raises UnsupportedError for a layer that the decoder does not know."""
    body = model.get_submodule(family.body)
    config = body.config
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise UnsupportedError("the model's attention is not causal")
    layers = tuple(
        _layer(module, family, config, index) for index, module in enumerate(body.layers[: config.num_hidden_layers])
    )
    softcap = config.final_logit_softcapping if family.softcaps_logits else None
    return Decoder(layers, _norm(body.norm, config.hidden_size), Projection.of([_linear(model.lm_head)]), softcap)


def _layer(layer: Any, family: Family, config: Any, index: int) -> Layer:
    def optional_norm(name: str | None) -> projection.Norm | None:
        return _norm(getattr(layer, name), width) if name else None

    width = config.hidden_size
    attention = layer.self_attn
    before_mlp = _norm(getattr(layer, family.before_mlp), width)
    if family.selection and "experts" in layer.mlp._modules:
        mlp: DenseMlp | Mixture = _mixture(layer.mlp, family, family.selection, before_mlp)
    else:
        mlp = _dense_mlp(layer.mlp, family, before_mlp)._replace(after=optional_norm(family.after_mlp))
    return Layer(
        qkv=Projection.of(
            [_linear(getattr(attention, name)) for name in family.qkv], _norm(layer.input_layernorm, width)
        ),
        attention=_attention(attention, family, config, index),
        out=Projection.of([_linear(attention.o_proj)]),
        after_attention=optional_norm(family.after_attention),
        mlp=mlp,
    )


def _dense_mlp(module: Any, family: Family, norm: projection.Norm | None) -> DenseMlp:
    gate_up = [_linear(getattr(module, name)) for name in family.gate_up]
    if len(gate_up) == 1:
        if len(gate_up[0].part.w) % 16:
            raise UnsupportedError("the MLP's width is not a multiple of 8")
        gate_up = gate_up[0].halves()
    activation = _activation(getattr(module, family.activation))
    return DenseMlp(Projection.of(gate_up, norm, activation), Projection.of([_linear(module.down_proj)]))


def _mixture(block: Any, family: Family, selection_of: Callable[[Any], Selection], norm: projection.Norm) -> Mixture:
    if block.training and getattr(block, "jitter_noise", 0):
        raise UnsupportedError("the router's jitter is on")
    router = getattr(block, family.router)
    bias = router.bias.detach() if family.router_has_bias else None
    module = getattr(block, family.shared_expert) if family.shared_expert else None
    # A config with no shared expert gives one of no width.
    shared = _dense_mlp(module, family, None) if module is not None and module.down_proj.in_features else None
    selection = selection_of(router)
    return Mixture(
        norm, router.weight.detach(), bias, selection, _experts(block.experts, norm, selection.top_k), shared
    )


def _experts(module: Any, norm: projection.Norm, top_k: int) -> Experts:
    """Their fallback reads the ids on the host, which a graph can't do."""
    reason = why_experts_stay(module) if uses_the_interface(module) else "the experts are not transformers' own"
    if reason or not isinstance(module, AcceleratedExperts):
        raise UnsupportedError(reason or "the experts have not been accelerated")
    experts = module.as_values()
    gate_up, down = (Stack._make(t if t is None else t.detach() for t in stack) for stack in experts[:2])
    experts = experts._replace(gate_up=gate_up, down=down)
    x = norm.weight[None]
    ids = torch.empty(1, top_k, device="meta")
    route = MOE.decide(card_for([x]), *experts.arguments(x, ids, ids)).route
    if route.op == TORCH:
        raise UnsupportedError(route.reason)
    return experts


def _attention(module: Any, family: Family, config: Any, index: int) -> Attention:
    previous = previous_name(module.config)
    if previous == module.config._attn_implementation:
        raise UnsupportedError(f"the model's attention is {previous}, and not ours")
    binding = bind(module, previous)
    if reason := why_not_stock(binding) or why_not_heads(module.head_dim, module.head_dim):
        raise UnsupportedError(reason)
    if module.layer_idx != index:
        raise UnsupportedError(f"layer {index} uses the cache of layer {module.layer_idx}")
    if module.training and module.attention_dropout:
        raise UnsupportedError("attention dropout is on")

    # transformers' sdpa attention drops the softcap.
    softcap = module.attn_logit_softcapping if family.softcaps_scores and previous == "eager" else None
    layer_type = config.layer_types[index] if family.window_by_layer_type else None
    has_window = family.window_in_every_layer or layer_type == "sliding_attention"
    kv_heads = config.num_key_value_heads
    rotation = rope_layer_types(family, config).index(layer_type if family.rope_by_layer_type else None)
    window = config.sliding_window if has_window else None
    plain = Attention(kv_heads, module.head_dim, module.scaling, softcap, window, rotation, family.interleaved_rope)
    if family.has_sinks:
        if previous != "eager":
            raise UnsupportedError(f"transformers' {previous} attention has no sinks")
        plain = plain._replace(sinks=module.sinks.detach())
    if not family.norms_q_and_k or not getattr(module, "use_qk_norm", True):
        return plain
    q_norm = _norm(module.q_norm, module.head_dim)
    k_norm = _norm(module.k_norm, module.head_dim)
    if q_norm[1:] != k_norm[1:]:
        raise UnsupportedError("the norms of q and k have different formulas")
    return plain._replace(q_weight=q_norm.weight, k_weight=k_norm.weight, eps=q_norm.eps, offset=q_norm.offset)


def _activation(module: nn.Module) -> int:
    if not module._parameters and not module._buffers:
        values = module(_PROBE.clone())
        for activation, expected in _ACTIVATIONS.items():
            if torch.dist(values, expected, math.inf) < 1e-5:
                return activation
    raise UnsupportedError(f"the MLP's activation, {type(module).__name__}, is neither SiLU nor GELU's tanh form")


def _linear(module: Any) -> Linear:
    """Detached tensors keep their memory alive, even if a parameter is given other data while a graph reads them."""
    if reason := why_linear_stays(module):
        raise UnsupportedError(reason)
    bias = None if module.bias is None else module.bias.detach()
    if not isinstance(module, QuantizedLinear):
        return Linear(Part(module.weight.detach(), bias=bias))
    tensors: Any = module.weight._tensors()
    if isinstance(tensors, Int4Tensors):
        return Linear(Part(tensors.packed, tensors.scales, tensors.zeros, bias), tensors.order)
    return Linear(Part(tensors.codes, tensors.scales, bias=bias))


def _norm(module: nn.Module, width: int) -> projection.Norm:
    weight = module._parameters.get("weight")
    if not isinstance(module, PlainNorm | OffsetNorm) or module.is_replaced() or weight is None:
        raise UnsupportedError(f"{type(module).__name__} is not a norm whose formula our ops compute")
    if weight.shape != (width,):
        raise UnsupportedError(f"a {type(module).__name__}'s weight is not as wide as its input")
    return projection.Norm(weight.detach().contiguous(), epsilon_of(module), float(isinstance(module, OffsetNorm)))
