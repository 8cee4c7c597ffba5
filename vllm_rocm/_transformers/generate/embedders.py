"""The look-up of tokens, as a model's own `forward` does it."""

import functools
from typing import Any

import torch
from torch import Tensor

from vllm_rocm._decode.embedding import Embedder
from vllm_rocm._decode.forward import Decoder
from vllm_rocm._decode.layers.post_norm import PostNormLayer
from vllm_rocm._transformers.generate.describe.model import Family

_MODALITIES = "image", "video", "audio"


def embedder_of(body: Any, config: Any, family: Family, decoder: Decoder) -> Embedder:
    """`config` is the whole model's."""
    stand_ins = _stand_ins(body, config, family, decoder.like.device)
    has_per_layer = any(isinstance(layer, PostNormLayer) and layer.input_gate for layer in decoder.layers)
    look_up = body.embed_tokens if stand_ins is None else functools.partial(_look_up, body, stand_ins)
    return Embedder(look_up, functools.partial(_per_layer, body, stand_ins) if has_per_layer else None)


def _stand_ins(body: Any, config: Any, family: Family, device: torch.device) -> Tensor | None:
    """For each token, the one that is looked up. A modality's token may lie beyond the vocabulary."""
    if family.images.stand_in is None:
        return None
    marks = [token for name in _MODALITIES if (token := getattr(config, f"{name}_token_id", None)) is not None]
    tokens = torch.arange(max(body.embed_tokens.num_embeddings, max(marks, default=0) + 1), device=device)
    tokens[marks] = family.images.stand_in(body.config)
    return tokens


def _look_up(body: Any, stand_ins: Tensor, tokens: Tensor) -> Tensor:
    return body.embed_tokens(stand_ins[tokens])


def _per_layer(body: Any, stand_ins: Tensor | None, tokens: Tensor, x: Tensor) -> Tensor:
    rows = body.get_per_layer_inputs(tokens if stand_ins is None else stand_ins[tokens], None)
    return body.project_per_layer_inputs(x, rows).flatten(1)
