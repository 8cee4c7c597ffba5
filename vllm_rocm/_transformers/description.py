"""The way from a model's modules to the fused decoder's description of it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm_rocm._decode.mlp import DenseMlp, Mixture, Selection
from vllm_rocm._decode.projection import Norm, Projection, halves_of
from vllm_rocm._decode.step import Decoder, Layer
from vllm_rocm._ops.eligibility import card_for
from vllm_rocm._ops.fused_linear import GELU_TANH, SILU, Linear
from vllm_rocm._ops.moe import MOE, Experts
from vllm_rocm._ops.routing import SELECT_EXPERTS
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._transformers.experts import AcceleratedExperts, uses_the_interface, why_experts_stay
from vllm_rocm._transformers.families import Family
from vllm_rocm._transformers.leaf_description import detached, linear_of, norm_of
from vllm_rocm._transformers.mixer_description import mixer_of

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
    return Decoder(layers, norm_of(body.norm, config.hidden_size), Projection.of([linear_of(model.lm_head)]), softcap)


def _layer(layer: Any, family: Family, config: Any, index: int) -> Layer:
    def optional_norm(name: str | None) -> Norm | None:
        return norm_of(getattr(layer, name), width) if name else None

    width = config.hidden_size
    before_mlp = norm_of(getattr(layer, family.before_mlp), width)
    if family.selection and "experts" in layer.mlp._modules:
        mlp: DenseMlp | Mixture = _mixture(layer.mlp, family, family.selection, before_mlp)
    else:
        mlp = _dense_mlp(layer.mlp, family, before_mlp)._replace(after=optional_norm(family.after_mlp))
    mixer, out = mixer_of(layer, family, config, index)
    return Layer(mixer, Projection.of([out]), optional_norm(family.after_attention), mlp)


def _dense_mlp(module: Any, family: Family, norm: Norm | None) -> DenseMlp:
    gate_up = [linear_of(getattr(module, name)) for name in family.gate_up]
    if len(gate_up) == 1:
        if len(gate_up[0].weight.codes) % 16:
            raise UnsupportedError("the MLP's width is not a multiple of 8")
        gate_up = halves_of(gate_up[0])
    activation = _activation(getattr(module, family.activation))
    return DenseMlp(Projection.of(gate_up, norm, activation), Projection.of([linear_of(module.down_proj)]))


def _mixture(block: Any, family: Family, selection_of: Callable[[Any], Selection], norm: Norm) -> Mixture:
    if block.training and getattr(block, "jitter_noise", 0):
        raise UnsupportedError("the router's jitter is on")
    router = getattr(block, family.router)
    bias = router.bias.detach() if family.router_has_bias else None
    module = getattr(block, family.shared_expert) if family.shared_expert else None
    # A config with no shared expert gives one of no width.
    shared = _dense_mlp(module, family, None) if module is not None and module.down_proj.in_features else None
    shared_gate = None
    if shared and family.shared_expert_gate:
        gate, gate_bias = linear_of(getattr(block, family.shared_expert_gate))
        if not gate.is_dense or gate_bias is not None or gate.codes.dtype != router.weight.dtype:
            raise UnsupportedError("the shared expert's gate is quantized, has a bias, or is not of the router's dtype")
        shared_gate = gate.codes[0]
    selection = selection_of(router)
    try:
        SELECT_EXPERTS.validate(router.weight.new_empty(0, len(router.weight)), *selection)
    except ValueError as error:
        raise UnsupportedError(str(error)) from None
    experts = _experts(block.experts, norm, selection.top_k)
    return Mixture(norm, router.weight.detach(), bias, selection, experts, shared, shared_gate)


def _experts(module: Any, norm: Norm, top_k: int) -> Experts:
    """Their fallback reads the ids on the host, which a graph can't do."""
    reason = why_experts_stay(module) if uses_the_interface(module) else "the experts are not transformers' own"
    if reason or not isinstance(module, AcceleratedExperts):
        raise UnsupportedError(reason or "the experts have not been accelerated")
    experts = module.as_values()
    gate_up, down = (Linear(detached(weight), bias if bias is None else bias.detach()) for weight, bias in experts[:2])
    experts = experts._replace(gate_up=gate_up, down=down)
    x = norm.weight[None]
    ids = torch.empty(1, top_k, device="meta")
    route = MOE.decide(card_for([x]), *experts.arguments(x, ids, ids)).route
    if route.op == TORCH:
        raise UnsupportedError(route.reason)
    return experts


def _activation(module: nn.Module) -> int:
    if not module._parameters and not module._buffers:
        values = module(_PROBE.clone())
        for activation, expected in _ACTIVATIONS.items():
            if torch.dist(values, expected, math.inf) < 1e-5:
                return activation
    raise UnsupportedError(f"the MLP's activation, {type(module).__name__}, is neither SiLU nor GELU's tanh form")
