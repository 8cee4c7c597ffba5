"""gpt-oss: attention with sinks, and experts whose router has a bias."""

from typing import Any

from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family
from vllm_rocm._transformers.generate.describe.rope import Rope


def _layer(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    window = mixers.window_by_layer_type(layer.self_attn, config)
    attention = mixers.with_sinks(mixers.attention(layer.self_attn, before_mixer, window), layer.self_attn)
    router = layer.mlp.router
    moe = mlp.moe_mlp(layer.mlp.experts, router, mlp.softmax_routing(router), before_mlp)
    return DecoderLayer(
        attention, projection_of(layer.self_attn.o_proj), moe._replace(router_bias=router.bias.detach())
    )


FAMILIES = {"gpt_oss": Family("gpt_oss", _layer, rope=Rope(repeats_angles=False))}
