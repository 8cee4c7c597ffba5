"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and attention with an output gate in the others."""

from functools import partial
from typing import Any

from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp
from vllm_rocm._decode.blocks.projection import Norm, Projection
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family, MtpNames
from vllm_rocm._transformers.generate.describe.rope import THREE_AXES

_MTP = MtpNames("mtp.", "layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


def _layer(layer: Any, config: Any, *, always_renormalizes: bool) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    return DecoderLayer(*mixer_of(layer, before_mixer), feed_forward_of(layer.mlp, before_mlp, always_renormalizes))


def mixer_of(layer: Any, norm: Norm | None) -> tuple[Attention | DeltaNet, Projection]:
    """With its output projection."""
    if "linear_attn" in layer._modules:
        return mixers.deltanet(layer.linear_attn, norm), projection_of(layer.linear_attn.out_proj)
    attention = mixers.attention(layer.self_attn, norm)._replace(gated=True)
    return mixers.with_qk_norms(attention, layer.self_attn), projection_of(layer.self_attn.o_proj)


def feed_forward_of(block: Any, norm: Norm | None, always_renormalizes: bool) -> DenseMlp | MoeMlp:
    if not mlp.has_experts(block):
        return mlp.gated_mlp(block, norm)
    routing = mlp.softmax_routing(block.gate, always_renormalizes or block.gate.norm_topk_prob)
    moe = mlp.moe_mlp(block.experts, block.gate, routing, norm)
    return mlp.with_shared_expert(moe, block.shared_expert, block.shared_expert_gate)


def _qwen3_5(package: str, body: str) -> Family:
    return Family(package, partial(_layer, always_renormalizes=True), body, THREE_AXES, mtp=_MTP)


FAMILIES = {
    "qwen3_next": Family("qwen3_next", partial(_layer, always_renormalizes=False), mtp=_MTP),
    "qwen3_5_text": _qwen3_5("qwen3_5", "model"),
    "qwen3_5": _qwen3_5("qwen3_5", "model.language_model"),
    "qwen3_5_moe_text": _qwen3_5("qwen3_5_moe", "model"),
    "qwen3_5_moe": _qwen3_5("qwen3_5_moe", "model.language_model"),
}
