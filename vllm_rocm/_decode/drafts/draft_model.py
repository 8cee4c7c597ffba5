"""A decoder that drafts, with a cache of its own. Only tokens that the main model has kept stay in that cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.drafts.drafter import MOST_DRAFTS, Choose
from vllm_rocm._decode.embedding import Embedder, PromptRows
from vllm_rocm._decode.prompt import Prompt, fill_cache
from vllm_rocm._decode.schedule import Angles, StepSchedule
from vllm_rocm._decode.step import StepKind
from vllm_rocm._decode.workspace import Workspace
from vllm_rocm._runtime.trace import record_all

ANY_POSITIONS = 2**30

# Tokenizers number their tokens roughly from the commonest. The head starts with a quarter of them, and doubles that
# whenever the call has produced more tokens beyond it than this share and a few special ones.
_FIRST_VOCABULARY_SHARE = 1 / 4
_LEAST_VOCABULARY = 1 << 15
_VOCABULARY_MULTIPLE = 1024
_MISSED_SHARE = 0.04
_SPARE_MISSES = 3


def visible_until(visible: Tensor | None, end: int) -> Tensor | None:
    """All the positions beyond `visible` are no padding."""
    return None if visible is None else torch.nn.functional.pad(visible, (0, end - visible.shape[1]), value=True)


class DraftParts(NamedTuple):
    workspace: Workspace
    embedder: Embedder
    angles: Angles


class DraftVocabulary:
    """The tokens that a draft's head scores. The head is most of what a small drafter reads."""

    def __init__(self, whole: int) -> None:
        self.whole = whole
        share = -(-int(whole * _FIRST_VOCABULARY_SHARE) // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        self.size = min(max(share, _LEAST_VOCABULARY), whole)
        self._seen = 0
        self._missed = 0

    def note(self, tokens: Sequence[Sequence[int]]) -> None:
        for row in tokens:
            self._seen += len(row)
            self._missed += sum(token >= self.size for token in row)
        if self._missed > _SPARE_MISSES + _MISSED_SHARE * self._seen:
            self.size = min(2 * self.size, self.whole)
            self._seen = 0
            self._missed = 0


class DraftModel:
    """Its RoPE counts the positions of its own cache. Only their differences matter, and only to the drafts."""

    def __init__(
        self, parts: DraftParts, cache: ModelCache, visible: Tensor | None, vocabulary: DraftVocabulary
    ) -> None:
        """`visible` is on the host, and marks the positions that are not padding. All those beyond it are visible."""
        self._parts = parts
        self._decoder = parts.workspace.decoder
        self._cache = cache
        self._visible = visible
        self._vocabulary = vocabulary
        self._schedule: StepSchedule | None = None
        parts.workspace.counters.zero_()

    def fill(self, tokens: Tensor, hidden: Tensor | None) -> None:
        """Adds `[sequences, positions]` tokens. An MTP layer takes the hidden states from which they were chosen."""
        self._schedule = None  # The cache's buffers may move.
        start = self._cache.length
        end = start + tokens.shape[1]

        # A prompt may mark its images with numbers that have no embedding.
        tokens = tokens.clamp(0, self._vocabulary.whole - 1)
        look_up, per_layer = self._parts.embedder

        def embed(sequences: Tensor, positions: Tensor) -> PromptRows:
            places = sequences, positions - start
            x = self._decoder.as_stream(look_up(tokens[places]))
            angles = [angles[0] for angles in self._parts.angles(positions[None])]
            layer_inputs = {} if per_layer is None else self._decoder.by_layer(per_layer(tokens[places], x))
            return PromptRows(x, angles, layer_inputs, None if hidden is None else hidden[places])

        if end > start:
            fill_cache(
                self._parts.workspace, self._cache, Prompt(end, visible_until(self._visible, end), None, embed, tokens)
            )

    def draft(self, tokens: Tensor, hidden: Tensor | None, count: int, choose: Choose) -> Tensor:
        """Adds tokens as `fill` does, and returns `count` drafts of what follows them."""
        most = min(MOST_DRAFTS + 1, _plan.MAX_SKINNY_TOKENS // len(tokens))
        if self._schedule is None or tokens.shape[1] > most:
            self.fill(tokens[:, :-1], None if hidden is None else hidden[:, :-1])
            tokens = tokens[:, -1:]
            hidden = None if hidden is None else hidden[:, -1:]
        logits, hidden = self._step(tokens, hidden)
        drafts = [choose((), logits)]
        if count > 1:
            with self._cache.taken_back():
                while len(drafts) < count:
                    logits, hidden = self._step(drafts[-1], hidden)
                    drafts.append(choose(drafts, logits))
        return torch.cat(drafts, 1)

    def _step(self, tokens: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the last position's logits and hidden states."""
        if self._schedule is None:
            self._schedule = self._new_schedule()
        kind = StepKind(tokens.shape[1], vocabulary=self._vocabulary.size)
        hidden = None if hidden is None else hidden.flatten(0, -2)
        (logits, hidden), calls = self._schedule.queue(tokens, kind, hidden)
        self._schedule.commit()
        record_all(calls)
        if kind.width > 1:
            logits, hidden = (each[kind.width - 1 :: kind.width] for each in (logits, hidden))
        return self._decoder.finished(logits), hidden

    def _new_schedule(self) -> StepSchedule:
        cache = self._cache
        visible = visible_until(self._visible, cache.length)
        visible = None if visible is None else visible.to(cache.device, non_blocking=True)
        rope_start = torch.full((cache.sequences, 1), cache.length, device=cache.device)
        workspace, embedder, angles = self._parts
        return StepSchedule(workspace, cache, visible, rope_start, angles, embedder, ANY_POSITIONS)
