"""The cache of a layer whose attention has an indexer.

Beside each token's key and value it holds the token's raw index key and its angles. A block's key is made from those
whenever a token completes the block, so taking tokens back needs no undoing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_rocm._decode.cache.paged import PagedCache
from vllm_rocm._decode.cache.tables import block_table


class IndexedCache(PagedCache):
    """Blocks leave padding out. A *tail* is the raw rows of each sequence's unfinished block."""

    def __init__(self, index_head: int, angles: int, block_size: int, like: Tensor, *args: Any, **kwargs: Any) -> None:
        """`angles` is the number of a token's cosines and sines."""
        super().__init__(like, *args, **kwargs)
        self.index_layout = index_head, angles, block_size
        self._block_size = block_size
        self._rows = like.new_empty(0, 1, 1, index_head + angles)
        self._block_keys = like.new_empty(0, self.sequences, index_head)
        self.place_bytes += self.sequences * like.element_size() * (index_head + angles + index_head // block_size)
        self._visible: Tensor | None = None
        self._unplaced_tail: Tensor | None = None
        self._filled = 0  # It has no raw rows before this position, but for that tail's.

    def extra_operands(self) -> Sequence[Tensor]:
        return self._rows, self._block_keys.transpose(0, 1)

    def note_padding(self, visible: Tensor | None) -> None:
        self._visible = visible
        if self._unplaced_tail is not None:
            slots, is_held = self._tail_slots()
            self._rows[slots[is_held], 0, 0] = self._unplaced_tail[is_held]
            self._unplaced_tail = None

    def resize(self, places: int) -> None:
        rows = self._rows.new_empty(places * self.sequences, *self._rows.shape[1:])
        block_keys = self._block_keys.new_zeros(-(-places // self._block_size), *self._block_keys.shape[1:])
        rows[: self.length * self.sequences] = self._rows[: self.length * self.sequences]
        block_keys[: self._blocks()] = self._block_keys[: self._blocks()]
        super().resize(places)
        self._rows = rows
        self._block_keys = block_keys

    def take_back(self, positions: int) -> None:
        if 0 < self.length - positions < self._filled:
            raise RuntimeError(
                f"can't crop {positions} tokens: an indexer takes back only those that the fused decoder added"
            )
        super().take_back(positions)

    def return_to(self, length: int) -> None:
        super().return_to(length)
        if not length:
            self._filled = 0
            self._unplaced_tail = None

    def fill_index(self, block_keys: Tensor, tail: Tensor) -> None:
        """Follows `fill`, with tensors like those of `read_index`. The tail waits to learn where the padding is."""
        blocks = min(block_keys.shape[1], self._blocks())
        self._block_keys[:blocks] = block_keys[:, :blocks].transpose(0, 1)
        self._unplaced_tail = tail
        self._filled = self.length

    def read_index(self) -> tuple[Tensor, Tensor]:
        """Copies of the `[sequences, blocks, head]` keys, and of the `[sequences, block size, row]` tail."""
        # A block that is not complete may hold the key of tokens that were taken back. Nobody reads that.
        block_keys = self._block_keys[: self._blocks()].transpose(0, 1).clone(memory_format=torch.contiguous_format)
        if self._unplaced_tail is not None:
            return block_keys, self._unplaced_tail.clone()
        slots, is_held = self._tail_slots()
        return block_keys, self._rows[slots, 0, 0].where(is_held[..., None], 0)

    def _blocks(self) -> int:
        return -(-self.length // self._block_size)

    def _tail_slots(self) -> tuple[Tensor, Tensor]:
        """The slot of each row of the tail, and whether there is such a row."""
        device = self._rows.device
        visible = torch.ones(self.sequences, self.length, dtype=torch.bool, device=device)
        if self._visible is not None:
            visible[:, : self._visible.shape[1]] = self._visible[:, : self.length]
        table = block_table(visible, torch.arange(self.sequences, device=device), self.length, None)
        counts = visible.sum(1, keepdim=True)
        numbers = counts - counts % self._block_size + torch.arange(self._block_size, device=device)
        return table.gather(1, numbers.clamp(max=self.length - 1)), numbers < counts
