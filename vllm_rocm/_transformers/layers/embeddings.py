"""Embeddings that hold a quantized weight, which a tied head shares."""

from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._ops.gemm.gather import gather_rows
from vllm_rocm._pickles import pickled_as
from vllm_rocm._transformers.layers.classes import Subclassed, change_class
from vllm_rocm._transformers.layers.stock_code import has_own_forward, is_stock, names_in
from vllm_rocm._weights.quantized import as_packed

# transformers' scaled embeddings have one of these as their `forward`:
#     super().forward(input_ids) * self.embed_scale
#     super().forward(input_ids) * self.embed_scale.to(self.weight.dtype)
_NAMES_OF_SCALING = (("super", "forward", "embed_scale"), ("super", "forward", "embed_scale", "to", "weight", "dtype"))
# Muse Glimmer's has this, and so reads its weight only through the look-up:
#     self.embed_norm(super().forward(input_ids))
_NAMES_OF_NORMING = (("embed_norm", "super", "forward"),)


@pickled_as("QuantizedEmbedding")
class QuantizedEmbedding(nn.Embedding):
    """Its `weight` is a QuantizedWeight, whose own dtype no cast changes."""

    like_rows: Tensor  # An empty buffer. It follows the model's casts, and so gives the rows their dtype.

    def forward(self, input: Tensor) -> Tensor:
        return gather_rows(input, as_packed(self.weight), self.like_rows.dtype)


@pickled_as("QuantizedScaledEmbedding")
class QuantizedScaledEmbedding(Subclassed):
    """Goes before a subclass of `nn.Embedding`, whose `super().forward` is then our look-up."""

    _after = (QuantizedEmbedding,)
    _scaling_forward: Any

    def __init_subclass__(cls) -> None:
        cls._scaling_forward = cls._original.forward if _only_scales(cls._original) else None

    def forward(self: Any, input_ids: Tensor) -> Tensor:
        if self._original.forward is not type(self)._scaling_forward:
            return super().forward(input_ids)  # type: ignore[misc]
        # Gemma's own code would round the factor to the dtype of the weight's scales.
        rows = QuantizedEmbedding.forward(self, input_ids)
        return rows * (self.embed_scale.to(rows.dtype) if isinstance(self.embed_scale, Tensor) else self.embed_scale)


def _only_scales(kind: Any) -> bool:
    return _has_a_forward_of(kind, _NAMES_OF_SCALING)


def _has_a_forward_of(kind: Any, names: tuple[tuple[str, ...], ...]) -> bool:
    return kind.__bases__ == (nn.Embedding,) and is_stock(kind.forward) and names_in(kind.forward) in names


def why_embedding_stays(module: nn.Embedding) -> str | None:
    if (
        type(module) is not nn.Embedding
        and not isinstance(module, QuantizedEmbedding)
        and not _has_a_forward_of(type(module), _NAMES_OF_SCALING + _NAMES_OF_NORMING)
    ):
        return f"{type(module).__name__} does more than look rows up and scale them"
    if module.max_norm is not None:
        return "max_norm writes to the embedding's rows"
    return "the embedding's forward has been replaced" if has_own_forward(module) else None


def rows_like(embedding: Any) -> Tensor:
    """A tensor with the dtype and the device of the rows."""
    return embedding.like_rows if isinstance(embedding, QuantizedEmbedding) else embedding.weight


def prepare_embedding(module: nn.Embedding) -> None:
    """Notes the dtype of the rows, which only the dense weight shows."""
    if "like_rows" not in module._buffers:
        like = torch.empty(0, dtype=module.weight.dtype, device=module.weight.device)
        module.register_buffer("like_rows", like, persistent=False)


def install_quantized_embedding(module: Any, weight: Any) -> None:
    """The rows keep the dtype of the dense weight, which may be on the meta device."""
    prepare_embedding(module)
    module.like_rows = torch.empty(0, dtype=module.like_rows.dtype, device=weight.device)
    module._parameters.pop("weight", None)
    if not isinstance(module, QuantizedEmbedding):
        is_plain = type(module) is nn.Embedding
        change_class(module, QuantizedEmbedding if is_plain else QuantizedScaledEmbedding._over(type(module)))
    module.add_module("weight", weight)


def install_dense_embedding(module: Any, weight: Tensor) -> None:
    module._modules.pop("weight", None)
    module._buffers.pop("like_rows", None)
    if isinstance(module, QuantizedEmbedding):
        change_class(module, getattr(module, "_original", nn.Embedding))
    module.register_parameter("weight", nn.Parameter(weight, requires_grad=False))
