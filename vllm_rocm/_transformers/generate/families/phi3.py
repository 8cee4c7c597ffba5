"""Phi-3 and Phi-4 are Mistral with one layer for q, k and v, and one for the gate and up."""

from typing import Any

from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family


def _layer(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.attention(layer.self_attn, before_mixer, config.sliding_window, qkv=["qkv_proj"])
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), mlp.merged_mlp(layer.mlp, before_mlp))


FAMILIES = {"phi3": Family("phi3", _layer)}
