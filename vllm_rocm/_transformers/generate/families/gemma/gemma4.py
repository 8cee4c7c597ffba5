"""Gemma 4 is Gemma 3 with a norm of v, a scale of each layer's result, and wider heads in its global layers.

Its mixture has experts beside each MLP. Its small models have an embedding for each layer, and their last layers read
the keys and values of earlier ones.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.blocks.mlp import RouterScales, Routing
from vllm_rocm._decode.blocks.mtp import MtpStem
from vllm_rocm._decode.blocks.projection import Norm, Projection
from vllm_rocm._decode.forward import Decoder
from vllm_rocm._decode.layers.post_norm import InputGate, ParallelExperts, PostNormLayer
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.describe import mixers, mlp, rope
from vllm_rocm._transformers.generate.describe.leaves import (
    linear_of,
    norm_of,
    projection_of,
    vector_of,
    weightless_eps,
)
from vllm_rocm._transformers.generate.describe.model import Family, Images
from vllm_rocm._transformers.generate.describe.post_norms import with_four_norms


def _layer(layer: Any, config: Any, *, images_see_ahead_globally: bool = False) -> PostNormLayer:
    attention = _attention(layer.self_attn, config)
    attention = attention._replace(images_see_ahead=images_see_ahead_globally or attention.window is not None)
    plain = with_four_norms(layer, config, attention)
    return plain._replace(
        experts=_experts(layer, plain.after_mlp) if getattr(layer, "enable_moe_block", False) else None,
        input_gate=_input_gate(layer, config) if getattr(layer, "hidden_size_per_layer_input", 0) else None,
        scale=vector_of(layer.layer_scalar, 1),
    )


def _attention(module: Any, config: Any) -> Attention:
    window = mixers.window_by_layer_type(module, config)
    if module.is_kv_shared_layer:
        weight, eps, offset = norm_of(module.q_norm, module.head_dim)
        block = mixers.attention(module, None, window, ["q_proj"])
        block = block._replace(q_weight=weight, eps=eps, offset=offset, source=_source(module, config))
    else:
        names = mixers.QKV[:2] if module.v_proj is None else mixers.QKV
        block = mixers.with_qk_norms(mixers.attention(module, None, window, names), module)._replace(normalizes_v=True)
        if weightless_eps(module.v_norm) != block.eps:
            raise UnsupportedError("the norms of k and v have different epsilons")
    return block._replace(rotation=rope.rotation_by_layer_type(module, config))


def _source(module: Any, config: Any) -> int:
    """The last layer of its type that has a cache. An assistant has none, and borrows one for each of its rotations."""
    layers = enumerate(zip(config.layer_types, config.kv_sharing_modes, strict=True))
    stores = (index for index, each in layers if each == (module.layer_type, "store"))
    return next(stores, rope.rotation_by_layer_type(module, config))


def _experts(layer: Any, after: Norm) -> ParallelExperts:
    router = layer.router
    width = len(after.weight)
    before = norm_of(layer.pre_feedforward_layernorm_2, width)
    of_dense = norm_of(layer.post_feedforward_layernorm_1, width)
    of_experts = norm_of(layer.post_feedforward_layernorm_2, width)
    if before[1:] != (weightless_eps(router.norm), 0) or not after[1:] == of_dense[1:] == of_experts[1:]:
        raise UnsupportedError("the norms around the experts have different formulas")
    weight, bias = linear_of(router.proj)
    if not weight.is_dense or bias is not None or router.scale.dtype != before.weight.dtype:
        raise UnsupportedError("the router is quantized, has a bias, or has a scale that is not of the model's dtype")
    moe = mlp.moe_mlp(layer.experts, router.proj, Routing(None, router.config.top_k_experts), before)
    of_each_expert = vector_of(router.per_expert_scale, weight.m)
    scales = RouterScales(vector_of(router.scale, width), router.scalar_root_size, of_each_expert)
    return ParallelExperts(moe._replace(scales=scales), of_dense.weight, of_experts.weight)


def _input_gate(layer: Any, config: Any) -> InputGate:
    return InputGate(
        gate=projection_of(layer.per_layer_input_gate),
        activation=mlp.activation_of(layer.act_fn),
        out=projection_of(layer.per_layer_projection),
        after=norm_of(layer.post_per_layer_input_norm, config.hidden_size),
    )


def _image_tokens(config: Any, inputs: dict[str, Any]) -> Tensor | None:
    types = inputs.get("mm_token_type_ids")
    return None if types is None or config.use_bidirectional_attention != "vision" else (types == 1) | (types == 2)


def _as_an_assistant(decoder: Decoder, model: Any) -> Decoder:
    """With clusters of tokens, their scores follow the hidden state."""
    outputs = [model.post_projection]
    if model.config.use_ordered_embeddings:
        outputs.append(model.masked_embedding.centroids)
    stem = MtpStem(None, None, projection_of(model.pre_projection))
    return decoder._replace(stem=stem, to_hidden=Projection.of([linear_of(each) for each in outputs]))


_IMAGES = Images(_image_tokens, stand_in=lambda config: config.pad_token_id)
_TEXT = Family("gemma4", _layer, rope=rope.BY_LAYER_TYPE, softcaps_logits=True)
_UNIFIED = replace(_TEXT, package="gemma4_unified", layer=partial(_layer, images_see_ahead_globally=True))
_ASSISTANT = replace(_TEXT, softcaps_logits=False, finish=_as_an_assistant, text_packages=("gemma4", "gemma4_unified"))

FAMILIES = {
    "gemma4_text": _TEXT,
    "gemma4": replace(_TEXT, body="model.language_model", images=_IMAGES),
    "gemma4_unified_text": _UNIFIED,
    "gemma4_unified": replace(_UNIFIED, body="model.language_model", images=replace(_IMAGES, see_beyond_windows=True)),
    "gemma4_assistant": replace(_ASSISTANT, package="gemma4_assistant"),
    "gemma4_unified_assistant": replace(_ASSISTANT, package="gemma4_unified_assistant"),
}
