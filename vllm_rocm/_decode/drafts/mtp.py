"""Drafts from the model's own MTP layer, which is run again on its own result for each further draft."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.drafts.costs import Costs
from vllm_rocm._decode.drafts.draft_model import DraftModel, DraftParts, DraftVocabulary
from vllm_rocm._decode.drafts.drafter import Choose, Drafter, Offer

_PRIOR = 0.6
_MOST_WAITING = 2048  # Positions whose hidden states are held before the layer is run on them.


@dataclass
class MtpContext:
    """What the layer knows of a conversation. It stays with the model's cache, since only that model's passes give it.

    Row r of its cache is made from the hidden state at position `first + r`, and the token after that.
    """

    cache: ModelCache
    first: int
    end: int  # The positions up to here have been seen. Those that are not in the cache wait in the lists.
    tokens: list[Tensor] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)

    @property
    def waiting(self) -> int:
        return self.end - self.first - self.cache.length

    def joined(self) -> tuple[Tensor, Tensor]:
        if len(self.tokens) == 1:
            return self.tokens[0], self.hidden[0]
        return torch.cat(self.tokens, 1), torch.cat(self.hidden, 1)

    def crop(self, end: int) -> None:
        """Follows the model's cache, which now ends there. The last position must wait for its next token."""
        stays = end - self.first - self.cache.length
        tokens, hidden = self.joined()
        if stays < 1:
            for layer in self.cache.layers:
                layer.return_to(end - self.first - 1)
            hidden = torch.zeros_like(hidden[:, :1])  # It is gone, which spoils one row of the many.
        self.end = end
        self.tokens = [tokens[:, : max(stays, 1)]]
        self.hidden = [hidden[:, : max(stays, 1)]]


class Mtp(Drafter):
    def __init__(
        self, parts: DraftParts, new_cache: Callable[[], ModelCache], visible: Tensor | None, most: int, costs: Costs
    ) -> None:
        """`visible` marks the positions of the model's cache that are not padding."""
        self.context: MtpContext | None = None
        self._parts = parts
        self._new_cache = new_cache
        self._visible = visible
        decoder = parts.workspace.decoder
        self._vocabulary = DraftVocabulary(decoder.head.rows)
        self._offer = Offer("the MTP layer", most, costs.of_a_draft(decoder, self._vocabulary.size), _PRIOR)
        self._model: DraftModel

    def resume(self, context: MtpContext, position: int) -> None:
        """Takes an earlier call's context, if it reaches the position where this one starts."""
        decoder = self._parts.workspace.decoder
        assert decoder.stem is not None
        wanted = decoder.stem.widths[1], decoder.like.dtype
        fits = all((each.shape[2], each.dtype) == wanted for each in context.hidden)
        if fits and context.hidden and context.first < position <= context.end:
            context.crop(position)
            self._start(context)

    def offer(self, is_padded: Sequence[bool]) -> Offer | None:
        return self._offer if self.context is not None and self.context.hidden else None

    def note_tokens(self, tokens: Sequence[Sequence[int]]) -> None:
        self._vocabulary.note(tokens)

    def note_hidden(self, position: int, tokens: Tensor, hidden: Tensor) -> None:
        context = self.context
        if context is None or context.end != position:
            context = self._start(MtpContext(self._new_cache(), position, position))
        context.tokens.append(tokens.clone())
        context.hidden.append(hidden.clone())
        context.end += tokens.shape[1]
        if context.waiting > _MOST_WAITING:
            tokens, hidden = context.joined()
            self._model.fill(tokens[:, 1:], hidden[:, :-1])
            context.tokens = [tokens[:, -1:].clone()]
            context.hidden = [hidden[:, -1:].clone()]

    def draft(self, sequences: Tensor, count: int, choose: Choose) -> Tensor:
        assert self.context is not None
        tokens, hidden = self.context.joined()
        self.context.tokens = []
        self.context.hidden = []
        return self._model.draft(torch.cat([tokens[:, 1:], sequences[:, -1:]], 1), hidden, count, choose)

    def _start(self, context: MtpContext) -> MtpContext:
        visible = self._visible
        if visible is not None:  # A row needs both of its positions.
            visible = visible[:, context.first : -1] & visible[:, context.first + 1 :]
        self.context = context
        self._model = DraftModel(self._parts, context.cache, visible, self._vocabulary)
        return context
