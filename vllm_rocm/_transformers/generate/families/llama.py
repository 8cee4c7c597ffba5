"""Llama: attention and a gated MLP, each with a norm in front of it."""

from typing import Any

from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family


def _layer(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.attention(layer.self_attn, before_mixer)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), mlp.gated_mlp(layer.mlp, before_mlp))


FAMILIES = {"llama": Family("llama", _layer)}
