"""A pass through a model, of any number of tokens a sequence. Its layers are those of layers/, made of blocks/."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.hyper_connection import HyperConnection, Streams
from vllm_rocm._decode.blocks.kinds import Mixer
from vllm_rocm._decode.blocks.mlp import MoeMlp
from vllm_rocm._decode.blocks.mtp import MtpStem, StreamsStem
from vllm_rocm._decode.blocks.ngram import NGram
from vllm_rocm._decode.blocks.projection import Norm, Projection, Residual
from vllm_rocm._decode.layers.hyper import HyperLayer, LastMix, NGramLayer
from vllm_rocm._decode.layers.post_norm import PostNormLayer
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._weights.packed import PackedWeight

Layer = DecoderLayer | PostNormLayer | HyperLayer
Part = TypeVar("Part")


class Decoder(NamedTuple):
    """A model as plain values. Its tensors share the memory of the model's own. Its layers are all of one kind."""

    layers: tuple[Layer, ...]
    # A launch of its own costs less than a prologue in each of the head's many workgroups.
    last_norm: Norm | LastMix
    head: Projection
    logit_softcap: float | None
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    stem: MtpStem | StreamsStem | None = None
    table: PackedWeight | None = None  # The embeddings, if their rows need only be unpacked. A step then does that.
    to_hidden: Projection | None = None  # Makes the hidden states that a drafter passes on to itself.

    @property
    def like(self) -> Tensor:
        """A vector with the width, the dtype and the device of the head's input."""
        return self.last_norm.weight

    @property
    def cached_mixers(self) -> list[Mixer]:
        """Those of the first layers, each of which has a cache. Any others read one of theirs."""
        return [layer.mixer for layer in self.layers if source_of(layer) is None]

    @property
    def ngram_layers(self) -> dict[int, NGramLayer]:
        """By the numbers of the layers that they come before."""
        layers = enumerate(self.layers)
        return {index: layer.ngrams for index, layer in layers if isinstance(layer, HyperLayer) and layer.ngrams}

    def as_stream(self, embeddings: Tensor) -> Tensor:
        """The residual stream in front of the first layer."""
        return embeddings if self.embedding_scale == 1 else embeddings * self.embedding_scale

    def by_layer(self, inputs: Tensor) -> dict[int, Tensor]:
        """Splits the columns of all the layers' own inputs."""
        widths = {index: layer.input_width for index, layer in enumerate(self.layers) if layer.input_width}
        return dict(zip(widths, inputs.split_with_sizes(list(widths.values()), 1), strict=True))

    def finished(self, logits: Tensor) -> Tensor:
        """From the head's result to the model's."""
        if self.logit_divisor != 1:
            logits = logits / self.logit_divisor
        softcap = self.logit_softcap
        return logits if softcap is None else torch.tanh(logits / softcap) * softcap

    def token_bytes(self) -> int:
        """About the most memory that one token of a prompt needs at once, the residual stream's copies included."""
        blocks: list[Any] = [block for layer in self.layers for block in (layer.mixer, layer.mlp)]
        blocks += (block for kind in (MoeMlp, HyperConnection, NGram) for block in found_in(self.layers, kind))
        streams = self.last_norm.stream_count if isinstance(self.last_norm, LastMix) else 1
        branch = max(block.token_bytes() for block in blocks)
        return branch + (4 + 4 * streams) * len(self.like) + 6 * sum(layer.input_width for layer in self.layers)


class Output(NamedTuple):
    normed: Tensor  # The head's input.
    hidden: Tensor  # What a drafting layer reads. In most families it is the same.


def source_of(layer: Layer) -> int | None:
    """The layer whose cache it reads, unless it has its own."""
    return getattr(layer.mixer, "source", None)


def found_in(values: tuple[Any, ...], kind: type[Part]) -> Iterator[Part]:
    """The parts of this kind in a decoder, or in any of its parts."""
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, tuple):
            yield from found_in(value, kind)


def tensors_in(values: tuple[Any, ...]) -> Iterator[Tensor]:
    return found_in(values, Tensor)


def forward(decoder: Decoder, batch: Batch) -> Output:
    """The tokens are then in the caches."""
    last = decoder.last_norm
    stream: Any = Streams.repeating(batch.x, last.stream_count) if isinstance(last, LastMix) else Residual(batch.x)
    if decoder.stem is not None and batch.hidden is not None:
        stream = decoder.stem(batch.x, batch.hidden)
    next_norms: list[Any] = [layer.first_norm for layer in decoder.layers[1:]]
    next_norms.append(last if isinstance(decoder.layers[-1], PostNormLayer) else None)
    for index, (layer, next_norm) in enumerate(zip(decoder.layers, next_norms, strict=True)):
        source = source_of(layer)
        cache = batch.caches[index if source is None else source]
        stream = layer(stream, cache, batch, batch.layer_inputs.get(index), next_norm)
    if isinstance(last, LastMix):
        normed, stream = last.connection(stream)
        return Output(normed, stream.x)
    normed = stream.normed_by(last)
    return Output(normed, normed if decoder.to_hidden is None else decoder.to_hidden(normed))
