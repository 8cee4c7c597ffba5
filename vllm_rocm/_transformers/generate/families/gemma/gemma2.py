"""Gemma 2 and 3 have a norm on both sides of each branch. Gemma 3 has other RoPE angles in its windowed layers."""

from typing import Any

from torch import Tensor

from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.layers.post_norm import PostNormLayer
from vllm_rocm._transformers.generate.describe import mixers, rope
from vllm_rocm._transformers.generate.describe.model import Family, Images
from vllm_rocm._transformers.generate.describe.post_norms import with_four_norms


def _gemma2(layer: Any, config: Any) -> PostNormLayer:
    return with_four_norms(layer, config, mixers.with_softcap(_attention(layer, config), layer.self_attn))


def _gemma3(layer: Any, config: Any) -> PostNormLayer:
    attention = mixers.with_qk_norms(_attention(layer, config), layer.self_attn)
    rotation = rope.rotation_by_layer_type(layer.self_attn, config)
    return with_four_norms(layer, config, attention._replace(rotation=rotation))


def _attention(layer: Any, config: Any) -> Attention:
    return mixers.attention(layer.self_attn, None, mixers.window_by_layer_type(layer.self_attn, config))


def _image_tokens(config: Any, inputs: dict[str, Any]) -> Tensor | None:
    types = inputs.get("token_type_ids")
    return None if types is None else types == 1


FAMILIES = {
    "gemma2": Family("gemma2", _gemma2, softcaps_logits=True),
    "gemma3_text": Family("gemma3", _gemma3, rope=rope.BY_LAYER_TYPE, softcaps_logits=True),
    "gemma3": Family("gemma3", _gemma3, "model.language_model", rope.BY_LAYER_TYPE, images=Images(_image_tokens)),
}
