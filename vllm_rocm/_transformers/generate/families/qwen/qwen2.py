"""Qwen2 is Llama with biases. Qwen3 normalises q and k, and Qwen3-MoE has experts in most layers."""

from typing import Any

from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp
from vllm_rocm._decode.blocks.projection import Norm
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family


def qwen2_layer(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    window = mixers.window_by_layer_type(layer.self_attn, config)
    attention = mixers.attention(layer.self_attn, before_mixer, window)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), mlp.gated_mlp(layer.mlp, before_mlp))


def _qwen3(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    window = mixers.window_by_layer_type(layer.self_attn, config)
    attention = mixers.attention(layer.self_attn, before_mixer, window)
    attention = mixers.with_qk_norms(attention, layer.self_attn)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), mlp.gated_mlp(layer.mlp, before_mlp))


def _qwen3_moe(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.attention(layer.self_attn, before_mixer, config.sliding_window)
    attention = mixers.with_qk_norms(attention, layer.self_attn)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), _feed_forward(layer.mlp, before_mlp))


def _feed_forward(block: Any, norm: Norm) -> DenseMlp | MoeMlp:
    if not mlp.has_experts(block):
        return mlp.gated_mlp(block, norm)
    return mlp.moe_mlp(block.experts, block.gate, mlp.softmax_routing(block.gate, block.gate.norm_topk_prob), norm)


FAMILIES = {
    "qwen2": Family("qwen2", qwen2_layer),
    "qwen3": Family("qwen3", _qwen3),
    "qwen3_moe": Family("qwen3_moe", _qwen3_moe),
}
