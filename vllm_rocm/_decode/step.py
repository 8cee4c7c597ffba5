"""One kind of step, bound to one cache's buffers. What depends on the position is worked out ahead, on the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.embedding import Embedder
from vllm_rocm._decode.forward import forward
from vllm_rocm._decode.ngram_feed import NGramFeed
from vllm_rocm._decode.replay.repeated_pass import RepeatedPass
from vllm_rocm._decode.replay.replayer import QueuedPass
from vllm_rocm._decode.workspace import Workspace
from vllm_rocm._ops.gemm.gather import GATHER_ROWS

# From a first position to the lengths, each table's slots and each rotation's angles, of some positions from there on.
# Each is int32 `[sequences, positions, words]`.
PlanAhead = Callable[[int], Sequence[Tensor]]


class StepKind(NamedTuple):
    width: int = 1  # The tokens of each sequence.
    is_trial: bool = False  # It checks drafts, so any number of its tokens may be kept.
    vocabulary: int | None = None  # The head may stop after so many tokens.


class BoundStep:
    """Its results are the logits, the hidden states, and then a trial's inputs of recurrent layers."""

    def __init__(
        self, workspace: Workspace, cache: ModelCache, kind: StepKind, tables: Mapping[int | None, Tensor],
        plan_ahead: PlanAhead,
    ) -> None:  # fmt: skip
        self.kind = kind
        self._workspace = workspace
        self._first = 0
        self._rows: Sequence[Tensor] = ()  # One for each position from the first, at which the step may start.
        sizes = self._plan(cache.length, plan_ahead)
        self._row = workspace.kept(("row", kind.width), sum(sizes))
        lengths, *rest = self._row.split(sizes)
        indices = {wraps_at: (table, rest.pop(0)) for wraps_at, table in tables.items()}
        rows = cache.sequences * kind.width
        angles = [one.view(torch.float32).view(rows, -1) for one in rest]
        numbers = torch.arange(cache.sequences + 1, dtype=torch.int32, device=cache.device)
        starts = workspace.kept(("starts", kind.width), len(numbers)).copy_(numbers * kind.width)
        sequences = workspace.kept("sequences", cache.sequences).copy_(numbers[:-1])
        decoder = workspace.decoder
        x_width, hidden_width = (len(decoder.like), 0) if decoder.stem is None else decoder.stem.widths
        x = self._kept_rows("x", rows, x_width)
        self._ids = workspace.kept(("ids", kind.width), rows, dtype=torch.int64)
        self._ids_by_sequence = self._ids.view(cache.sequences, kind.width)
        hidden = self._kept_rows("hidden", rows, hidden_width) if hidden_width else None
        self._layer_inputs = self._kept_rows("layer inputs", rows, sum(layer.input_width for layer in decoder.layers))
        operands = cache.operands(indices, rows)
        self.batch = Batch(x, starts, lengths, sequences, workspace.counters, angles, operands, True)
        self.batch = self.batch._replace(hidden=hidden, layer_inputs=decoder.by_layer(self._layer_inputs))
        self._feeds = [
            NGramFeed(layer.table, own, self.batch.layer_inputs[index])
            for (index, layer), own in zip(decoder.ngram_layers.items(), cache.ngrams, strict=True)
        ]
        inputs = [self._ids, *self.batch.tensors()]
        late = [feed.rows for feed in self._feeds]
        self.repeated = RepeatedPass(workspace.steps, (kind, self.batch.signature(inputs)), inputs, late)

    def prepare(self, position: int, plan_ahead: PlanAhead) -> bool:
        """Returns whether the step is recorded."""
        if not 0 <= position - self._first < len(self._rows):
            self._plan(position, plan_ahead)
        return self.repeated.record()

    def set_inputs(self, position: int, tokens: Tensor, embedder: Embedder, hidden: Tensor | None) -> None:
        decoder = self._workspace.decoder
        self._row.copy_(self._rows[position - self._first])
        if decoder.table is None:
            self.batch.x.copy_(decoder.as_stream(embedder.look_up(tokens.flatten())))
        else:
            self._ids_by_sequence.copy_(tokens)
        if embedder.per_layer is not None:
            self._layer_inputs.copy_(embedder.per_layer(tokens.flatten(), self.batch.x))
        if self.batch.hidden is not None and hidden is not None:
            self.batch.hidden.copy_(hidden)
        for feed in self._feeds:
            feed.ask(tokens)

    def start(self) -> QueuedPass:
        queued = self.repeated.start(self.as_written, self._send_ngrams)
        if not self.kind.is_trial:
            self.keep_tokens()
        return queued

    def keep_tokens(self, count: Tensor | None = None) -> None:
        """The n-gram layers take the step's tokens, or so many of a trial's."""
        for feed in self._feeds:
            feed.keep(count)

    def as_written(self) -> list[Tensor]:
        """The pass itself, with no replay."""
        decoder = self._workspace.decoder
        batch = self.batch._replace(trial_inputs=[] if self.kind.is_trial else None)
        if (table := decoder.table) is not None:
            batch = batch._replace(x=GATHER_ROWS(self._ids, *table.operands, table.k, batch.x.dtype))
        normed, hidden = forward(decoder, batch)
        head = decoder.head.first_rows(self.kind.vocabulary or decoder.head.rows)
        return [head(normed), hidden, *(tensor for inputs in batch.trial_inputs or () for tensor in inputs)]

    def _send_ngrams(self) -> None:
        for feed in self._feeds:
            feed.send()

    def _kept_rows(self, name: str, rows: int, width: int) -> Tensor:
        return self._workspace.kept((name, self.kind.width), rows, width, dtype=self._workspace.decoder.like.dtype)

    def _plan(self, position: int, plan_ahead: PlanAhead) -> list[int]:
        """A row has the lengths, the slots for each table and the angles. Returns their sizes in words."""
        width = self.kind.width
        lengths, *of_each_token = plan_ahead(position)
        windows = (one.unfold(1, width, 1).mT for one in of_each_token)
        columns = [column.transpose(0, 1).flatten(1) for column in (lengths[:, width - 1 :], *windows)]
        self._first = position
        self._rows = torch.cat(columns, 1).unbind()
        return [column.shape[1] for column in columns]
