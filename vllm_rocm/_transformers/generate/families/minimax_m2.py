"""MiniMax-M2 normalises q and k over all their heads, and chooses its experts by sigmoids with a bias."""

from typing import Any

from vllm_rocm._decode.blocks.mlp import Routing
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family


def _layer(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.with_whole_norms(mixers.attention(layer.self_attn, before_mixer), layer.self_attn)
    block = layer.mlp
    mlp.require_no_jitter(block)
    routing = Routing(block.e_score_correction_bias, block.gate.top_k, sigmoid=True)
    moe = mlp.moe_mlp(block.experts, block.gate, routing, before_mlp)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), moe)


FAMILIES = {"minimax_m2": Family("minimax_m2", _layer)}
