"""Drafts what followed the latest tokens when they last occurred.

The search is on the host, which must know of a match to choose the next pass, and has each token by then.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_rocm._decode.drafts.drafter import Choose, Drafter, Offer

LONGEST_MATCH = 4
_CHARACTERS = sys.maxunicode + 1
_PRIORS = (0.1, 0.3, 0.5, 0.7)  # By the length of the match.


class Lookup(Drafter):
    def __init__(self, prompts: Tensor, most: int, longest_match: int, vocabulary: int) -> None:
        self._most = most
        self._longest_match = longest_match
        self._texts = [""] * len(prompts)  # A token is a character, so that `str.rfind` does the search.
        self._following: list[str | None] = []  # What follows each sequence's match.
        # A prompt may mark its images with numbers that have no embedding.
        self.note_tokens(prompts.cpu().clamp(0, vocabulary - 1).tolist())

    def note_tokens(self, tokens: Sequence[Sequence[int]]) -> None:
        added = ("".join([chr(token % _CHARACTERS) for token in row]) for row in tokens)
        self._texts = [text + more for text, more in zip(self._texts, added, strict=True)]

    def offer(self, is_padded: Sequence[bool]) -> Offer | None:
        self._following = []
        shortest = self._longest_match
        for text, has_ended in zip(self._texts, is_padded, strict=True):
            size, following = (shortest, None) if has_ended else self._match(text)
            if not size:
                return None
            shortest = min(shortest, size)
            self._following.append(following)
        return Offer(f"a match of {shortest}", self._most, 0.0, _PRIORS[min(shortest, len(_PRIORS)) - 1])

    def guess(self) -> Sequence[int | None]:
        return [None if following is None else ord(following[0]) for following in self._following]

    def draft(self, sequences: Tensor, count: int, choose: Choose) -> Tensor:
        # A match near the end means that the text repeats itself with that period.
        rows = [list(map(ord, ((following or "\0") * count)[:count])) for following in self._following]
        return torch.tensor(rows, device="cpu").to(sequences.device, non_blocking=True)

    def _match(self, text: str) -> tuple[int, str]:
        """The length of the longest end that occurred before, and what followed it the last time."""
        size = 0
        end = len(text) - 1
        while size < self._longest_match and (start := text.rfind(text[-size - 1 :], 0, end)) >= 0:
            size += 1
            end = start + size
        return size, text[end : end + self._most]
