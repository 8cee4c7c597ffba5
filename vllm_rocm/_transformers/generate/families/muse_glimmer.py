"""Muse Glimmer has Gemma 2's four norms, a gate on attention's output, and layers without RoPE."""

from typing import Any

from vllm_rocm._decode.forward import Decoder
from vllm_rocm._decode.layers.post_norm import PostNormLayer
from vllm_rocm._transformers.generate.describe import mixers, rope
from vllm_rocm._transformers.generate.describe.leaves import norm_of, weightless_eps
from vllm_rocm._transformers.generate.describe.model import Family, Images
from vllm_rocm._transformers.generate.describe.post_norms import with_four_norms


def _layer(layer: Any, config: Any) -> PostNormLayer:
    module = layer.self_attn
    attention = mixers.attention(module, None, mixers.window_by_layer_type(module, config), [*mixers.QKV, "gate_proj"])
    ones = norm_of(layer.input_layernorm, config.hidden_size).weight.new_ones(module.head_dim)
    attention = attention._replace(
        q_weight=ones,
        k_weight=ones,
        eps=weightless_eps(module.qk_norm),
        scale=module.scaling * module.qk_scale_factor,
        rotation=0 if config.layer_rope_theta[module.layer_idx] else rope.UNROTATED,
    )
    return with_four_norms(layer, config, attention)


def _with_multiplier(decoder: Decoder, model: Any) -> Decoder:
    return decoder._replace(logit_divisor=1 / model.config.text_config.output_multiplier)


FAMILIES = {
    "muse_glimmer": Family(
        "muse_glimmer",
        _layer,
        "model.language_model",
        rope.Rope(extra=rope.no_rotation),
        softcaps_logits=True,
        images=Images(stand_in=lambda config: 0),
        finish=_with_multiplier,
    )
}
