"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts that are chosen by groups, beside a shared one."""

from typing import Any

from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp
from vllm_rocm._decode.blocks.projection import Norm
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family, MtpNames

MTP = MtpNames("model.layers.{}.", "", "enorm", "hnorm", "eh_proj", "shared_head.norm")


def _layer(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    attention = mixers.latent_attention(layer.self_attn, before_mixer)
    return DecoderLayer(attention, projection_of(layer.self_attn.o_proj), feed_forward(layer.mlp, before_mlp))


def feed_forward(block: Any, norm: Norm) -> DenseMlp | MoeMlp:
    if not mlp.has_experts(block):
        return mlp.gated_mlp(block, norm)
    moe = mlp.moe_mlp(block.experts, block.gate, mlp.grouped_sigmoid_routing(block.gate), norm)
    return mlp.with_shared_expert(moe, block.shared_experts)


FAMILIES = {package: Family(package, _layer, mtp=MTP) for package in ("deepseek_v3", "glm4_moe_lite")}
