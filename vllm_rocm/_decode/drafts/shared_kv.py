"""Drafts from an assistant that has no cache of its own, as Gemma 4's. It attends to the model's keys and values.

Its position stays where it is while it drafts. Each draft starts from the hidden state that the one before gave.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.cache.borrowed import BorrowedCache
from vllm_rocm._decode.drafts.costs import Costs
from vllm_rocm._decode.drafts.draft_model import ANY_POSITIONS, DraftParts, DraftVocabulary, visible_until
from vllm_rocm._decode.drafts.drafter import Choose, Drafter, Offer
from vllm_rocm._decode.schedule import StepSchedule
from vllm_rocm._decode.step import StepKind
from vllm_rocm._runtime.trace import record_all

_PRIOR = 0.6


class Clusters(NamedTuple):
    """Only the tokens of the best few clusters are drafted. Their scores follow the hidden state in a step's result."""

    of_token: Tensor
    kept: int

    def masked(self, logits: Tensor, scores: Tensor) -> Tensor:
        least = scores.topk(self.kept).values[:, -1:]
        return logits.masked_fill((scores < least)[:, self.of_token[: logits.shape[1]]], -torch.inf)


class SharedKvAssistant(Drafter):
    def __init__(
        self, parts: DraftParts, cache: BorrowedCache, visible: Tensor | None, clusters: Clusters | None, most: int,
        costs: Costs,
    ) -> None:  # fmt: skip
        """`visible` is on the host, and marks the positions that are not padding. All those beyond it are visible."""
        self._parts = parts
        self._cache = cache
        self._visible = visible
        self._clusters = clusters
        decoder = parts.workspace.decoder
        self._vocabulary = DraftVocabulary(decoder.head.rows)
        self._offer = Offer("the assistant", most, costs.of_a_draft(decoder, self._vocabulary.size), _PRIOR)
        self._hidden: Tensor | None = None
        self._schedule: StepSchedule | None = None
        self._addresses: list[int] = []  # Of the buffers that the schedule is bound to.
        parts.workspace.counters.zero_()

    def offer(self, is_padded: Sequence[bool]) -> Offer | None:
        return None if self._hidden is None else self._offer

    def note_tokens(self, tokens: Sequence[Sequence[int]]) -> None:
        self._vocabulary.note(tokens)

    def note_hidden(self, position: int, tokens: Tensor, hidden: Tensor) -> None:
        self._hidden = hidden[:, -1].clone()

    def draft(self, sequences: Tensor, count: int, choose: Choose) -> Tensor:
        assert self._hidden is not None
        schedule = self._current_schedule()
        kind = StepKind(vocabulary=self._vocabulary.size)
        hidden = self._hidden
        width = hidden.shape[1]
        drafts: list[Tensor] = []
        while len(drafts) < count:
            (logits, hidden), calls = schedule.queue(
                drafts[-1] if drafts else sequences[:, -1:], kind, hidden[:, :width]
            )
            schedule.commit()
            record_all(calls)
            if self._clusters is not None:
                logits = self._clusters.masked(logits, hidden[:, width:])
            drafts.append(choose(drafts, logits))
        return torch.cat(drafts, 1)

    def _current_schedule(self) -> StepSchedule:
        """The model's cache gets new buffers as it grows."""
        cache = self._cache
        addresses = [buffer.data_ptr() for layer in cache.paged for buffer in layer.buffers]
        if self._schedule is None or addresses != self._addresses:
            visible = visible_until(self._visible, cache.length)
            rope_start = torch.full((cache.sequences, 1), cache.length + 1, device="cpu")
            if visible is not None:
                rope_start = visible.sum(1, keepdim=True) + 1
                visible = visible.to(cache.device)
            workspace, embedder, angles = self._parts
            rope_start = rope_start.to(cache.device)
            self._schedule = StepSchedule(workspace, cache, visible, rope_start, angles, embedder, ANY_POSITIONS)
            self._addresses = addresses
        return self._schedule
