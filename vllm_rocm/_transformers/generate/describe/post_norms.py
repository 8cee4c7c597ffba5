"""Layers that normalise a branch before they add it."""

from typing import Any

from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.layers.post_norm import PostNormLayer
from vllm_rocm._transformers.generate.describe import mlp
from vllm_rocm._transformers.generate.describe.leaves import norm_of, projection_of

_GEMMAS_NORMS = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


def with_four_norms(layer: Any, config: Any, attention: Attention) -> PostNormLayer:
    """One on each side of each branch, under the names that Gemma 2 gives them. `attention` has none of its own."""
    first, after_mixer, before_mlp, after_mlp = (
        norm_of(getattr(layer, name), config.hidden_size) for name in _GEMMAS_NORMS
    )
    blocks = attention, projection_of(layer.self_attn.o_proj), mlp.gated_mlp(layer.mlp, None)
    return PostNormLayer(*blocks, first, after_mixer, before_mlp, after_mlp)
