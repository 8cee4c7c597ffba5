"""Ministral 3 is Mistral with a scale of q that grows with the position. Mistral 3 puts images before either."""

from typing import Any

from torch import Tensor

from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._transformers.generate.describe import rope
from vllm_rocm._transformers.generate.describe.model import Family
from vllm_rocm._transformers.generate.families import mistral


def _layer(layer: Any, config: Any) -> DecoderLayer:
    plain = mistral.layer_of(layer, config)
    assert isinstance(plain.mixer, Attention)
    return plain._replace(mixer=plain.mixer._replace(scales_q=config.model_type == "ministral3"))


def _q_scales(config: Any, positions: Tensor) -> Tensor | None:
    if config.model_type != "ministral3":
        return None
    parameters = config.rope_parameters
    periods = (positions // parameters["original_max_position_embeddings"]).float()
    return (1 + parameters["llama_4_scaling_beta"] * periods.log1p())[..., None]


_ROPE = rope.Rope(extra=_q_scales)

FAMILIES = {
    "ministral3": Family("ministral3", _layer, rope=_ROPE),
    "mistral3": Family("mistral3", _layer, "model.language_model", _ROPE, text_packages=("mistral", "ministral3")),
}
