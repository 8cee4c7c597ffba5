"""Gemma 2 and 3 have a norm on both sides of each branch. Gemma 3 has other RoPE angles in its windowed layers."""

from typing import Any

from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.forward import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import norm_of, projection_of
from vllm_rocm._transformers.generate.describe.model import Family, Rope

_ROPE_BY_LAYER_TYPE = Rope(by_layer_type=True)


def _gemma2(layer: Any, config: Any) -> DecoderLayer:
    attention = mixers.with_softcap(_attention(layer, config), layer.self_attn)
    return _with_norms(layer, config, attention)


def _gemma3(layer: Any, config: Any) -> DecoderLayer:
    attention = mixers.with_qk_norms(_attention(layer, config), layer.self_attn)
    layer_type = config.layer_types[layer.self_attn.layer_idx]
    rotation = _ROPE_BY_LAYER_TYPE.layer_types(config).index(layer_type)
    return _with_norms(layer, config, attention._replace(rotation=rotation))


def _attention(layer: Any, config: Any) -> Attention:
    window = mixers.window_by_layer_type(layer.self_attn, config)
    return mixers.attention(layer.self_attn, norm_of(layer.input_layernorm, config.hidden_size), window)


def _with_norms(layer: Any, config: Any, attention: Attention) -> DecoderLayer:
    width = config.hidden_size
    feed_forward = mlp.gated_mlp(layer.mlp, norm_of(layer.pre_feedforward_layernorm, width))
    feed_forward = feed_forward._replace(after=norm_of(layer.post_feedforward_layernorm, width))
    after_attention = norm_of(layer.post_attention_layernorm, width)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), feed_forward, after_attention)


FAMILIES = {
    "gemma2": Family("gemma2", _gemma2, softcaps_logits=True),
    "gemma3_text": Family("gemma3", _gemma3, rope=_ROPE_BY_LAYER_TYPE, softcaps_logits=True),
    "gemma3": Family("gemma3", _gemma3, "model.language_model", _ROPE_BY_LAYER_TYPE, images_see_ahead=True),
}
