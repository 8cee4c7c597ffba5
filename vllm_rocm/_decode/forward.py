"""A pass through a model, of any number of tokens a sequence.

A layer is made of the blocks in blocks/:

    a mixer, which is attention or Gated DeltaNet | its output projection + residual | an MLP + residual
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.attention import Attention, LatentAttention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp, add_branch
from vllm_rocm._decode.blocks.mtp import MtpStem
from vllm_rocm._decode.blocks.projection import Norm, Projection, Residual
from vllm_rocm._weights.packed import PackedWeight

Mixer = Attention | LatentAttention | DeltaNet


class DecoderLayer(NamedTuple):
    mixer: Mixer
    out: Projection
    mlp: DenseMlp | MoeMlp
    after_mixer: Norm | None = None  # Some families normalise a branch before they add it.


class Decoder(NamedTuple):
    """A model as plain values. Its tensors share the memory of the model's own."""

    layers: tuple[DecoderLayer, ...]
    last_norm: Norm  # A launch of its own costs less than a prologue in each of the head's many workgroups.
    head: Projection
    logit_softcap: float | None
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    stem: MtpStem | None = None
    table: PackedWeight | None = None  # The embeddings, if their rows need only be unpacked. A step then does that.

    def as_stream(self, embeddings: Tensor) -> Tensor:
        """The residual stream in front of the first layer."""
        return embeddings if self.embedding_scale == 1 else embeddings * self.embedding_scale

    def logits(self, x: Tensor) -> Tensor:
        """From rows of `forward`'s result. They have not been through `finished`."""
        return self.head(self.last_norm(x))

    def finished(self, logits: Tensor) -> Tensor:
        if self.logit_divisor != 1:
            logits = logits / self.logit_divisor
        softcap = self.logit_softcap
        return logits if softcap is None else torch.tanh(logits / softcap) * softcap

    def token_bytes(self) -> int:
        """About the most memory that one token of a prompt needs at once, the residual stream's copies included."""
        branches = (block.token_bytes() for layer in self.layers for block in (layer.mixer, layer.mlp))
        return max(branches) + 8 * len(self.last_norm.weight)


def tensors_in(values: tuple[Any, ...]) -> Iterator[Tensor]:
    """Those of a decoder, or of any of its parts."""
    for value in values:
        if isinstance(value, tuple):
            yield from tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


def forward(decoder: Decoder, batch: Batch) -> Tensor:
    """Returns the residual stream after the last layer. The tokens are then in the caches."""
    stream = Residual(batch.x)
    if decoder.stem is not None and batch.hidden is not None:
        stream = Residual(decoder.stem(batch.x, batch.hidden))
    next_norms = [*(layer.mixer.split_norm for layer in decoder.layers[1:]), None]
    for layer, cache, next_norm in zip(decoder.layers, batch.caches, next_norms, strict=True):
        stream = add_branch(
            stream.x, layer.out, layer.mixer(stream, cache, batch), layer.after_mixer, layer.mlp.split_norm
        )
        stream = layer.mlp(stream, next_norm, batch.counters)
    return stream.x
