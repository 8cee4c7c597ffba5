"""SmolLM3 is Llama with no RoPE in some layers."""

from typing import Any

from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import mixers, mlp, rope
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family


def _layer(layer: Any, config: Any) -> DecoderLayer:
    before_mixer, before_mlp = pre_norms(layer, config)
    module = layer.self_attn
    attention = mixers.attention(module, before_mixer, mixers.window_by_layer_type(module, config))
    attention = attention._replace(rotation=0 if module.use_rope else rope.UNROTATED)
    return DecoderLayer(attention, projection_of(module.o_proj), mlp.gated_mlp(layer.mlp, before_mlp))


FAMILIES = {"smollm3": Family("smollm3", _layer, rope=rope.Rope(extra=rope.no_rotation))}
