"""Gives a step the rows of its n-grams. Their table is on the host, which must so wait for the step's tokens.

device   | copies the tokens | the layers before the n-grams |  | the rest of the step
host     | queues both       | hashes, gathers, and sends the rows |
"""

import numpy as np
import torch
from torch import Tensor

from vllm_rocm._decode.blocks.ngram_table import NGramTable
from vllm_rocm._decode.cache.ngram import NGramCache


class NGramFeed:
    def __init__(self, table: NGramTable, cache: NGramCache, rows: Tensor) -> None:
        """The step reads `rows`, which has one for each token."""
        self.rows = rows
        self._table = table
        self._cache = cache
        self._copied = torch.cuda.Event() if rows.is_cuda else None
        self._sequences, columns = np.divmod(np.arange(len(rows)), len(rows) // len(cache.context))
        self._columns = columns + table.context
        self._history: Tensor
        self._on_the_host: Tensor

    def ask(self, tokens: Tensor) -> None:
        self._history = self._cache.with_context(tokens.to(self.rows.device))
        self._on_the_host = self._history.to("cpu", non_blocking=True)
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(self.rows.device))

    def send(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()
        rows = self._table.rows(self._on_the_host, self._sequences, self._columns, is_pinned=self.rows.is_cuda)
        self.rows.copy_(rows, non_blocking=True)

    def keep(self, count: Tensor | None = None) -> None:
        """The cache takes the step's tokens, or only so many of them."""
        if count is None:
            self._cache.note(self._history)
        else:
            self._cache.note_first(self._history, count)
