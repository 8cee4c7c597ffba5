"""The look-up in front of an n-gram layer. Its table is far too large for a card, so all of this runs on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class NGramTable(NamedTuple):
    """An n-gram's hash is the XOR of its tokens times their multipliers. Each head takes that modulo a prime."""

    gather: Callable[[Tensor, Tensor], Tensor]  # Writes the rows of some numbers into a tensor.
    multipliers: Any  # An int64 array, from the latest token back.
    primes: Any  # This and the next are int64 arrays, with a row for each length of n-gram from two up.
    offsets: Any
    end_token: int
    row_width: int
    dtype: torch.dtype

    @property
    def context(self) -> int:
        """The earlier tokens on which a token's rows depend."""
        return len(self.multipliers) - 1

    @property
    def width(self) -> int:
        return self.primes.size * self.row_width

    def rows(self, history: Tensor, sequences: Any, columns: Any, *, is_pinned: bool) -> Tensor:
        """Those of the tokens `history[sequences, columns]`, each of which has its context in front of it."""
        grams = history.numpy()[sequences[:, None], columns[:, None] - np.arange(self.context + 1)]
        # No n-gram reaches back past an end token.
        earlier = grams[:, 1:]
        earlier[np.logical_or.accumulate(earlier == self.end_token, 1)] = self.end_token
        hashes = np.bitwise_xor.accumulate(grams * self.multipliers, 1)[:, 1:, None]
        numbers = torch.from_numpy(hashes % self.primes + self.offsets)
        rows = torch.empty(*numbers.shape, self.row_width, dtype=self.dtype, device="cpu", pin_memory=is_pinned)
        return self.gather(numbers, rows).flatten(1)
