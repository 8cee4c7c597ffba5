"""A layer whose residual is several streams. A hyper-connection mixes them into each block's input.

any n-grams | hyper-connection | mixer | its output projection | hyper-connection | MLP

A block's result joins the streams within the next hyper-connection's launches.
"""

from typing import Any, NamedTuple

from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.hyper_connection import HyperConnection, Streams
from vllm_rocm._decode.blocks.kinds import Mixer, Mlp
from vllm_rocm._decode.blocks.ngram import NGram
from vllm_rocm._decode.blocks.ngram_table import NGramTable
from vllm_rocm._decode.blocks.projection import Projection, Residual


class NGramLayer(NamedTuple):
    block: NGram
    table: NGramTable
    number: int  # That of its cache, counted from the end. These follow the caches of the mixers.

    def __call__(self, streams: Streams, rows: Tensor, batch: Batch) -> Streams:
        operands: Any = batch.caches[self.number]
        state, _, log = operands
        is_trial = batch.trial_inputs is not None
        streams, inputs = self.block(streams, rows, state, batch.starts, batch.sequences, is_trial=is_trial)
        if batch.trial_inputs is not None:
            batch.trial_inputs.append((inputs,))
        if log is not None:
            log.copy_(inputs)
        return streams


class HyperLayer(NamedTuple):
    mixer: Mixer
    out: Projection
    mlp: Mlp
    before_mixer: HyperConnection
    before_mlp: HyperConnection
    ngrams: NGramLayer | None = None
    first_norm: None = None

    @property
    def input_width(self) -> int:
        return 0 if self.ngrams is None else self.ngrams.table.width

    def __call__(self, streams: Streams, cache: Any, batch: Batch, given: Tensor | None, next_norm: None) -> Streams:
        if self.ngrams is not None and given is not None:
            streams = self.ngrams(streams, given, batch)
        x, streams = self.before_mixer(streams)
        streams = streams.with_branch(self.out(self.mixer(Residual(x), cache, batch)))
        x, streams = self.before_mlp(streams)
        return streams.with_branch(self.mlp.branch(x, batch.counters))


class LastMix(NamedTuple):
    """Takes the place of a model's last norm."""

    connection: HyperConnection
    stream_count: int
    weight: Tensor  # The first stream's part of its norm's.
