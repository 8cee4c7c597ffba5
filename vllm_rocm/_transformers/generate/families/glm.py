"""GLM's RoPE pairs neighbours. GLM-4 adds a norm after each branch, and GLM-4.5 has DeepSeek-V3's experts."""

from typing import Any

from vllm_rocm._decode.layers.post_norm import PostNormLayer
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import norm_of, pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family
from vllm_rocm._transformers.generate.families import deepseek_v3


def _glm(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.attention(layer.self_attn, before_mixer)._replace(interleaved=True)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), mlp.merged_mlp(layer.mlp, before_mlp))


def _glm4(layer: Any, config: Any) -> PostNormLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    after_mixer = norm_of(layer.post_self_attn_layernorm, config.hidden_size)
    after_mlp = norm_of(layer.post_mlp_layernorm, config.hidden_size)
    attention = mixers.attention(layer.self_attn, None)._replace(interleaved=True)
    blocks = attention, projection_of(layer.self_attn.o_proj), mlp.merged_mlp(layer.mlp, None)
    return PostNormLayer(*blocks, before_mixer, after_mixer, before_mlp, after_mlp)


def _glm4_moe(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.attention(layer.self_attn, before_mixer)
    if layer.self_attn.use_qk_norm:
        attention = mixers.with_qk_norms(attention, layer.self_attn)
    return DecoderLayer(
        attention, projection_of(layer.self_attn.o_proj), deepseek_v3.feed_forward(layer.mlp, before_mlp)
    )


FAMILIES = {
    "glm": Family("glm", _glm),
    "glm4": Family("glm4", _glm4),
    "glm4_moe": Family("glm4_moe", _glm4_moe, mtp=deepseek_v3.MTP),
}
