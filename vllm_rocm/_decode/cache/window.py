"""The keys and values of a layer with a sliding window, which forgets what no later token can see."""

import sys
from typing import Any

from torch import Tensor

from vllm_rocm._decode.cache.paged import PagedCache

# A pass writes its tokens before it attends, so they need places beyond the window. These also let it take back
# 127 tokens, besides a pass's rejected drafts.
_SPARE_PLACES = 136


class WindowCache(PagedCache):
    window: int

    def __init__(self, window: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.window = window
        self.records_past = False  # It then forgets nothing until `take_back`.

    @property
    def reads_in_place(self) -> bool:
        return False

    @property
    def wraps_at(self) -> int | None:
        return self.places

    def places_for(self, end: int, span: int, room: int) -> int:
        if self.records_past:
            return self.places if end - self.oldest < self.places else room - self.oldest + 1
        most = self.window + max(span, _SPARE_PLACES)
        return min(self.places if end < self.places else room + 1, most)

    def reach(self) -> int:
        if self.records_past:
            return self.oldest + self.places - 1
        return sys.maxsize if self.places >= self.window + _SPARE_PLACES else self.places - 1

    def unwritten(self, end: int) -> list[Tensor]:
        return []

    def commit(self, positions: int) -> None:
        super().commit(positions)
        self.note_writes(self.length)

    def note_writes(self, end: int) -> None:
        self.oldest = max(self.oldest, end - self.places)

    def can_return_to(self, length: int) -> bool:
        return length <= 0 or self._first_seen(length) >= self.oldest

    def take_back(self, positions: int) -> None:
        self.note_writes(self.length + 1)  # A step may have run ahead.
        if not self.can_return_to(self.length - positions):
            raise RuntimeError(
                f"can't crop {positions} tokens: a sliding window of {self.window} would need keys that it has "
                "forgotten. Call `activate_past_recording` on the cache before they are added"
            )
        super().take_back(positions)
        if self.records_past:
            self.oldest = self._first_seen(self.length)

    def _first_seen(self, position: int) -> int:
        return max(position - self.window + 1, 0)

    def _first_read(self) -> int:
        return self.oldest if self.records_past else self._first_seen(self.length)

    def _new_buffer(self, like: Tensor, places: int) -> Tensor:
        """Padding is never written, and must be finite for whoever reads the cache."""
        return like.new_zeros(places * self.sequences, *like.shape[1:])
