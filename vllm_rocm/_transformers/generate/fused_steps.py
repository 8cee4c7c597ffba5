"""A run of the fused decoder's steps, on a transformers cache that stays true throughout."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from vllm_rocm._decode.cache.ngram import NGramCache
from vllm_rocm._decode.drafts.drafter import MOST_DRAFTS
from vllm_rocm._decode.replay.replayer import QueuedPass
from vllm_rocm._decode.schedule import StepSchedule
from vllm_rocm._decode.step import StepKind
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import Route, record_all
from vllm_rocm._transformers.generate.cache.adoption import Adoption, own_layers
from vllm_rocm._transformers.generate.cache.layers import FusedLayer
from vllm_rocm._transformers.generate.fused_model import MISMATCH, FusedModel

# Takes what `Drafter.note_hidden` does.
NoteHidden = Callable[[int, Tensor, Tensor], None]


class FusedSteps:
    """Making one raises UnsupportedError if the next step can't be fused."""

    def __init__(
        self, fused: FusedModel, adoption: Adoption, keywords: dict[str, Any], sequences: int, most: float, *,
        is_users: bool, note_hidden: NoteHidden | None,
    ) -> None:  # fmt: skip
        """The keywords' mask and positions include the coming token. No more than `most` steps will be asked for."""
        self._fused = fused
        self._cache = keywords["cache"]
        device = fused.workspace.device
        length = adoption.length
        mask = keywords.get("attention_mask")
        if mask is not None and mask.shape != (sequences, length + 1):
            raise UnsupportedError(MISMATCH)
        visible = None if mask is None else mask.to(device, torch.bool)
        rope_start = fused.rope_positions(keywords["position_ids"][..., -1:], sequences, 1)
        stops = list(fused.stops_ahead(length, visible, rope_start))
        self.steps_left, reason = min([(most, ""), *stops])
        if self.steps_left < 1:
            raise UnsupportedError(reason)
        self.steps_taken = 0
        self.model_cache = adoption.adopt(is_users=is_users)
        self.can_undo_a_step = not self.model_cache.recurrent
        self._length = length
        self._queued: QueuedPass | None = None
        cached = None if visible is None else visible[:, :-1]
        self._note_hidden = note_hidden
        self._fed: Tensor  # The tokens of the latest step, as `[sequences, width]`.
        self._trial: QueuedPass
        self._keeping: tuple[Tensor, list[Route]] | None = None
        # Drafts may reach beyond the call's end, which spares its last passes new widths.
        self._positions = int(min(most + MOST_DRAFTS, 2**30, *(ahead for ahead, _ in stops)))
        self._schedule = StepSchedule(
            fused.workspace,
            self.model_cache,
            cached,
            rope_start,
            fused.angles,
            fused.embedder,
            self._positions,
        )

    @property
    def most_drafts(self) -> int:
        return self._positions - self.steps_taken - 1 if self.steps_left > 1 else 0

    @property
    def has_run_ahead(self) -> bool:
        return self._queued is not None

    def has_its_cache(self) -> bool:
        """False once a user's code has changed the cache in any way but through the views that it shows."""
        layers = own_layers(self._cache)
        stores = [store for store in self.model_cache.layers if not isinstance(store, NGramCache)]
        length = self._length + self.steps_taken
        return len(layers) == len(stores) and all(
            isinstance(layer, FusedLayer) and layer.store is store and store.length == length and layer.is_intact()
            for layer, store in zip(layers, stores, strict=True)
        )

    def prepare(self) -> None:
        self._schedule.prepare()

    def queue(self, tokens: Tensor) -> None:
        """Starts the step of these tokens. With `can_undo_a_step`, it counts only if `take` follows."""
        if self._queued is None and self.steps_left:
            self._fed = tokens[:, None]
            self._queued = self._schedule.queue(self._fed)

    def take(self, tokens: Tensor) -> Tensor:
        self.queue(tokens)
        assert self._queued is not None
        (logits, hidden), calls = self._queued
        self._schedule.commit()
        self._queued = None
        self._count(1, hidden, calls)
        return self._fused.decoder.finished(logits)

    def queue_trial(self, tokens: Tensor) -> Tensor:
        """From each sequence's latest token and its drafts, to `[sequences, width, vocabulary]` logits."""
        self._fed = tokens
        self._trial = self._schedule.queue(tokens, StepKind(tokens.shape[1], is_trial=True))
        return self._fused.decoder.finished(self._trial.results[0]).unflatten(0, tokens.shape)

    def start_keeping(self, count: Tensor) -> None:
        """The cache will take so many of the trial's tokens. `count` is on the device, and nothing waits for it."""
        self._keeping = count, self._schedule.advance_states(count)

    def keep(self, count: int) -> None:
        """Follows `start_keeping`, with the same number."""
        assert self._keeping is not None
        (_, calls), self._keeping = self._keeping, None
        self._schedule.keep(count)
        if count:
            self._count(count, self._trial.results[1], [*self._trial.calls, *calls])

    def close(self) -> None:
        if self._keeping is not None and self.model_cache.is_users:  # An interrupt most often comes during the wait.
            self._schedule.keep(int(self._keeping[0]))
        if self._schedule.is_starting and self.model_cache.is_users and not self.can_undo_a_step:
            self._empty_the_cache()

    def _count(self, count: int, hidden: Tensor, calls: list[Route]) -> None:
        position = self._length + self.steps_taken
        self.steps_left = max(self.steps_left - count, 0)
        self.steps_taken += count
        if self._note_hidden is not None:
            self._note_hidden(position, self._fed[:, :count], hidden.unflatten(0, self._fed.shape)[:, :count])
        record_all(calls)

    def _empty_the_cache(self) -> None:
        """Some recurrent states may hold a token that others lack. `generate` refills an empty cache correctly."""
        self._cache.layers[:] = DynamicCache(config=self._fused.config).layers
        warnings.warn(
            "vllm_rocm: the cache was emptied, because a step of its recurrent layers was cut short", stacklevel=1
        )
