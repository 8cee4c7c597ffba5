"""Qwen2-VL and 2.5-VL are Qwen2 with positions on three axes, as Qwen3-VL and its mixture are Qwen3.

Qwen3-VL also adds features from inside its image encoder to the results of its first layers.
"""

from typing import Any

from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp
from vllm_rocm._decode.blocks.projection import Norm
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp, rope
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family, Images
from vllm_rocm._transformers.generate.families.qwen.qwen2 import qwen2_layer


def _qwen3_vl(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.with_qk_norms(mixers.attention(layer.self_attn, before_mixer), layer.self_attn)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), _feed_forward(layer.mlp, before_mlp))


def _feed_forward(block: Any, norm: Norm) -> DenseMlp | MoeMlp:
    if not mlp.has_experts(block):
        return mlp.gated_mlp(block, norm)
    return mlp.moe_mlp(block.experts, block.gate, mlp.softmax_routing(block.gate), norm)


_BODY = "model.language_model"
_DEEPSTACK = Images(feed_first_layers=True)

FAMILIES = {
    "qwen2_vl": Family("qwen2_vl", qwen2_layer, _BODY, rope.THREE_AXES),
    "qwen2_5_vl": Family("qwen2_5_vl", qwen2_layer, _BODY, rope.THREE_AXES),
    "qwen3_vl": Family("qwen3_vl", _qwen3_vl, _BODY, rope.THREE_AXES, images=_DEEPSTACK),
    "qwen3_vl_moe": Family("qwen3_vl_moe", _qwen3_vl, _BODY, rope.THREE_AXES, images=_DEEPSTACK),
}
