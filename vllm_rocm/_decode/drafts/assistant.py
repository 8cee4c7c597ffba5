"""Drafts from a smaller model with the same vocabulary."""

from collections.abc import Sequence

from torch import Tensor

from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.drafts.costs import Costs
from vllm_rocm._decode.drafts.draft_model import DraftModel, DraftParts, DraftVocabulary
from vllm_rocm._decode.drafts.drafter import Choose, Drafter, Offer

_PRIOR = 0.6


class Assistant(Drafter):
    def __init__(self, parts: DraftParts, cache: ModelCache, visible: Tensor | None, most: int, costs: Costs) -> None:
        """`cache` is empty. `visible` has a column for each of the call's first tokens."""
        decoder = parts.workspace.decoder
        self._vocabulary = DraftVocabulary(decoder.head.rows)
        self._model = DraftModel(parts, cache, visible, self._vocabulary)
        self._cache = cache
        self._offer = Offer("the assistant", most, costs.of_a_draft(decoder, self._vocabulary.size), _PRIOR)

    def offer(self, is_padded: Sequence[bool]) -> Offer:
        return self._offer

    def note_tokens(self, tokens: Sequence[Sequence[int]]) -> None:
        self._vocabulary.note(tokens)

    def draft(self, sequences: Tensor, count: int, choose: Choose) -> Tensor:
        return self._model.draft(sequences[:, self._cache.length :], None, count, choose)
