"""Mistral is Llama with a sliding window. Ministral has it in some layers alone, and Mixtral has experts."""

from typing import Any

from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family


def layer_of(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.attention(layer.self_attn, before_mixer, config.sliding_window)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), mlp.gated_mlp(layer.mlp, before_mlp))


def _ministral(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    window = mixers.window_by_layer_type(layer.self_attn, config)
    attention = mixers.attention(layer.self_attn, before_mixer, window)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), mlp.gated_mlp(layer.mlp, before_mlp))


def _mixtral(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.attention(layer.self_attn, before_mixer, config.sliding_window)
    block = layer.mlp
    mlp.require_no_jitter(block)
    moe = mlp.moe_mlp(block.experts, block.gate, mlp.softmax_routing(block.gate), before_mlp)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), moe)


FAMILIES = {
    "mistral": Family("mistral", layer_of),
    "ministral": Family("ministral", _ministral),
    "mixtral": Family("mixtral", _mixtral),
}
