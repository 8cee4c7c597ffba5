"""Runs a prompt through the decoder in chunks, so that its memory does not grow with its length."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.cache.ngram import NGramCache
from vllm_rocm._decode.cache.recurrent import TokenPlaces
from vllm_rocm._decode.cache.tables import block_table, blocks_of, table_width
from vllm_rocm._decode.chunks import ROW_MULTIPLE, Chunk, Pass, Span, chunks_of
from vllm_rocm._decode.embedding import PromptRows
from vllm_rocm._decode.forward import Decoder, Output, forward
from vllm_rocm._decode.workspace import Workspace
from vllm_rocm._runtime.trace import record_all

# A chunk has as many tokens as fit in this memory. Each chunk reads every weight, so a larger one is faster.
CHUNK_BYTES = 640 << 20
_MOST_CHUNK_TOKENS = 4096
_LEAST_CHUNK_TOKENS = 256

# A layer with a window holds a whole chunk beyond it, so together they bound the chunk too.
_WINDOW_BYTES = 256 << 20

# Up to here a fast card would wait for Python, so passes are rounded up to a few sizes and replayed.
_MOST_REPLAYED_ROWS = 2048

# From so many tokens on, a pass of the last token alone costs less than the layers that the others can then skip.
_LEAST_SKIPPING_TOKENS = 256


class Prompt(NamedTuple):
    """The positions from the cache's length up to `end`. The last is no padding in any sequence."""

    end: int
    visible: Tensor | None  # This and the next are on the host, as `chunks_of` takes them.
    images: Tensor | None
    # From the sequence and the position of each row, on the device.
    embed: Callable[[Tensor, Tensor], PromptRows]
    tokens: Tensor | None  # `[sequences, positions]`. A model with n-gram layers needs them.
    most_positions: int | None = None  # In a chunk.
    # Gets each chunk's first position, and its `[sequences, positions, width]` hidden states.
    observe: Callable[[int, Tensor], None] | None = None


def run_prompt(workspace: Workspace, cache: ModelCache, prompt: Prompt) -> Tensor:
    """Returns the logits of the last position. If it fails, `ModelCache.restored_on_failure` applies."""
    with _after_prompt(workspace, cache, prompt) as last_rows:
        return workspace.decoder.head(torch.stack([row for _, row in sorted(last_rows.items())]))


def fill_cache(workspace: Workspace, cache: ModelCache, prompt: Prompt) -> None:
    """The same without logits. This prompt may end with padding."""
    with _after_prompt(workspace, cache, prompt):
        pass


@contextlib.contextmanager
def _after_prompt(workspace: Workspace, cache: ModelCache, prompt: Prompt) -> Iterator[dict[int, Tensor]]:
    most = min(_most_positions(workspace, cache), prompt.most_positions or prompt.end)
    edges = [cache.length, *([prompt.end - 1] if _ends_apart(workspace.decoder, cache, prompt) else []), prompt.end]
    chunks = []
    for first, end in itertools.pairwise(edges):
        visible, images = (None if marks is None else marks[:, :end] for marks in (prompt.visible, prompt.images))
        chunks += chunks_of(cache.sequences, first, end, most, visible, images)
    widest = max(chunk.end - chunk.first for chunk in chunks)
    cache.reserve(prompt.end, widest)
    cache.note_padding(prompt.visible)
    if any(chunk.padding for chunk in chunks):
        cache.clear_padding(prompt.end)
    passes = _Passes(workspace, cache, prompt)
    try:
        with cache.restored_on_failure(widest):
            for chunk in chunks:
                passes.run(chunk)
            yield passes.last_rows
    finally:
        workspace.prompts.release_memory()


def _ends_apart(decoder: Decoder, cache: ModelCache, prompt: Prompt) -> bool:
    """Layers that cache nothing matter only to the last token."""
    is_long = prompt.end - cache.length > 1 and (prompt.end - cache.length) * cache.sequences >= _LEAST_SKIPPING_TOKENS
    ends_in_an_image = prompt.images is not None and bool(prompt.images[:, -1].any())
    return len(decoder.cached_mixers) < len(decoder.layers) and is_long and not ends_in_an_image


def _most_positions(workspace: Workspace, cache: ModelCache) -> int:
    tokens = CHUNK_BYTES // workspace.token_bytes
    if window_bytes := sum(layer.place_bytes for layer in cache.paged if layer.window):
        tokens = min(tokens, _WINDOW_BYTES // window_bytes * cache.sequences)
    tokens = min(max(tokens // ROW_MULTIPLE * ROW_MULTIPLE, _LEAST_CHUNK_TOKENS), _MOST_CHUNK_TOKENS)
    return max(tokens // cache.sequences, 1)


def _pass_padding(cache: ModelCache, prompt: Prompt, padding: list[Span]) -> None:
    """Before a sequence's first token, its states are zero and would stay so."""
    visible = prompt.visible
    if spans := [span for span in padding if visible is not None and visible[span.sequence, : span.first].any()]:
        for layer in cache.recurrent:
            layer.pass_padding(_places_of(spans))


def _history(layer: NGramCache, prompt: Prompt) -> Tensor:
    """The prompt's tokens behind their context, on the host."""
    assert prompt.tokens is not None
    tokens = prompt.tokens.cpu()
    if prompt.visible is not None:
        tokens = tokens.where(prompt.visible[:, layer.length :], layer.end_token)
    return torch.cat([layer.context.cpu(), tokens], 1)


def _places_of(spans: Sequence[Span]) -> TokenPlaces:
    positions = [torch.arange(span.first, span.end, device="cpu") for span in spans]
    sequences = [torch.full_like(each, span.sequence) for each, span in zip(positions, spans, strict=True)]
    return TokenPlaces(torch.cat(sequences), torch.cat(positions))


def _rounded_rows(tokens: int) -> int:
    if tokens > _MOST_REPLAYED_ROWS:
        return tokens
    return 1 << (tokens - 1).bit_length() if tokens < ROW_MULTIPLE else -(-tokens // ROW_MULTIPLE) * ROW_MULTIPLE


class _Passes:
    def __init__(self, workspace: Workspace, cache: ModelCache, prompt: Prompt) -> None:
        self.last_rows: dict[int, Tensor] = {}  # Of the head's input, by sequence.
        self._workspace = workspace
        self._cache = cache
        self._prompt = prompt
        self._numbers = torch.arange(cache.sequences, dtype=torch.int32, device=cache.device)
        visible = None if prompt.visible is None else prompt.visible.to(cache.device)
        width = table_width(prompt.end)
        self._tables = {wraps_at: block_table(visible, self._numbers, width, wraps_at) for wraps_at in cache.wraps()}
        self._first = cache.length
        self._histories = [_history(layer, prompt) for layer in cache.ngrams]

    def run(self, chunk: Chunk) -> None:
        _pass_padding(self._cache, self._prompt, chunk.padding)
        decoder = self._workspace.decoder
        observe = self._prompt.observe
        if chunk.end < self._prompt.end and (cached := len(decoder.cached_mixers)) < len(decoder.layers):
            decoder = decoder._replace(layers=decoder.layers[:cached])
            observe = None
        hidden = None
        for one in chunk.passes:
            output = self._run_pass(decoder, one)
            if hidden is None and observe is not None:
                hidden = output.hidden.new_zeros(self._cache.sequences, chunk.end - chunk.first, output.hidden.shape[1])
            ends = itertools.accumulate(span.end - span.first for span in one.spans)
            for (sequence, first, end), row in zip(one.spans, ends, strict=True):
                if end == self._prompt.end:
                    self.last_rows[sequence] = output.normed[row - 1].clone()
                if hidden is not None:
                    hidden[sequence, first - chunk.first : end - chunk.first] = output.hidden[row - end + first : row]
        for layer, history in zip(self._cache.ngrams, self._histories, strict=True):
            layer.note(history[:, chunk.first - self._first : chunk.end - self._first + layer.context.shape[1]])
        self._cache.commit(chunk.end - chunk.first)
        if observe is not None and hidden is not None:
            observe(chunk.first, hidden)

    def _run_pass(self, decoder: Decoder, one: Pass) -> Output:
        places = _places_of(one.spans)
        batch = self._batch_of(one, places)
        if len(batch.x) > _MOST_REPLAYED_ROWS:
            output = forward(decoder, batch)
        else:
            inputs = batch.tensors()
            key = len(decoder.layers), batch.signature(inputs)
            results, calls = self._workspace.prompts.run(key, lambda: forward(decoder, batch), inputs)
            output = Output(*results)
            record_all(calls)
        self._cache.keep_logs(batch.caches, places)
        return output

    def _batch_of(self, one: Pass, places: TokenPlaces) -> Batch:
        cache = self._cache
        visible = self._prompt.visible
        counts = [0] * cache.sequences
        lengths = [0] * cache.sequences
        for sequence, first, end in one.spans:
            counts[sequence] = end - first
            lengths[sequence] = end if visible is None else int(visible[sequence, :end].sum())
        spare = _rounded_rows(sum(counts)) - sum(counts)
        # A spare row repeats the last token, and has no slot.
        rows = [torch.cat([each, each[-1:].expand(spare)]) for each in places]
        all_slots = (blocks_of(places.positions, places.sequences, cache.sequences, at) for at in self._tables)
        on_host = [
            torch.tensor([0, *itertools.accumulate(counts)], device="cpu"),
            torch.tensor(lengths, device="cpu"),
            *rows,
            *(torch.nn.functional.pad(slots, (0, spare), value=-1) for slots in all_slots),
        ]
        sent = torch.cat(on_host).int().to(cache.device, non_blocking=True)
        starts, sent_lengths, sequences, positions, *slots = sent.split(list(map(len, on_host)))
        x, angles, layer_inputs, hidden = self._prompt.embed(sequences, positions)
        width = table_width(max(span.end for span in one.spans))
        tables = zip(self._tables.items(), slots, strict=True)
        operands = cache.operands({at: (table[:, :width], own) for (at, table), own in tables}, len(x))
        counters = self._workspace.counters
        batch = Batch(x, starts, sent_lengths, self._numbers, counters, angles, operands, False, one.is_causal)
        return batch._replace(hidden=hidden, layer_inputs={**layer_inputs, **self._ngram_rows(*rows)})

    def _ngram_rows(self, sequences: Tensor, positions: Tensor) -> dict[int, Tensor]:
        device = self._cache.device
        found = {}
        for (index, layer), history in zip(self._workspace.decoder.ngram_layers.items(), self._histories, strict=True):
            columns = positions.numpy() - self._first + layer.table.context
            rows = layer.table.rows(history, sequences.numpy(), columns, is_pinned=device.type == "cuda")
            found[index] = rows.to(device, non_blocking=True)
        return found
