"""OLMo 3 has its norms after the branches, and normalises q and k over all their heads."""

from typing import Any

from vllm_rocm._decode.layers.post_norm import PostNormLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp, rope
from vllm_rocm._transformers.generate.describe.leaves import norm_of, projection_of
from vllm_rocm._transformers.generate.describe.model import Family


def _layer(layer: Any, config: Any) -> PostNormLayer:
    module = layer.self_attn
    attention = mixers.attention(module, None, mixers.window_by_layer_type(module, config))
    attention = mixers.with_whole_norms(attention, module)
    return PostNormLayer(
        attention._replace(rotation=rope.rotation_by_layer_type(module, config)),
        projection_of(module.o_proj),
        mlp.gated_mlp(layer.mlp, None),
        first_norm=None,
        after_mixer=norm_of(layer.post_attention_layernorm, config.hidden_size),
        before_mlp=None,
        after_mlp=norm_of(layer.post_feedforward_layernorm, config.hidden_size),
    )


FAMILIES = {"olmo3": Family("olmo3", _layer, rope=rope.BY_LAYER_TYPE)}
