"""One layer's keys and values, in buffers that the ops read where they lie."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_rocm._ops.attention import int8_rows

_CONVERTED_ELEMENTS = 1 << 23  # At a time, so that int8 rows never have a whole copy in fp32.


class PagedCache:
    """Each buffer is `[places * sequences, 1, KV heads, row]`, which the ops take as blocks of one token.

    Position p of sequence s is block `p % places * sequences + s`. Only a `WindowCache` ever wraps. Padding has
    positions too, as in transformers, and the block tables leave those out.
    """

    window: int | None = None
    mtp_context: object = None  # The first such layer of a model carries this from one call to the next.

    def __init__(
        self, like: Tensor, sequences: int, heads: int, sizes: Sequence[int], *, is_int8: bool = False
    ) -> None:
        """`like` has the device and the dtype of the keys. `sizes` has the head size of each buffer."""
        self.dtype = like.dtype
        self.sequences = sequences
        self.heads = tuple((heads, size) for size in sizes)  # Those of the keys and of the values, with their sizes.
        self.is_int8 = is_int8
        self.length = 0
        self.oldest = 0  # The first position that it still holds.
        self.places = 0
        self.is_users = True
        self._has_lent_views = False
        rows = [size + int8_rows.SCALE_BYTES * is_int8 for size in sizes]
        self.buffers = [like.new_empty(0, 1, heads, row, dtype=torch.int8 if is_int8 else None) for row in rows]
        self.place_bytes = sequences * heads * sum(rows) * self.buffers[0].element_size()

    @property
    def reads_in_place(self) -> bool:
        """Whether `read` gives views, so that a write to them changes the cache."""
        return not self.is_int8

    @property
    def wraps_at(self) -> int | None:
        return None

    def operands(self) -> Sequence[Tensor]:
        """The keys and the values."""
        return self.buffers

    def extra_operands(self) -> Sequence[Tensor]:
        """What its layer takes after the `PagedOperands`."""
        return ()

    def note_padding(self, visible: Tensor | None) -> None:
        """Comes before any pass. `visible` marks the positions that are not padding, as are all those beyond it."""

    def places_for(self, end: int, span: int, room: int) -> int:
        """The places for passes of up to `span` positions until `end`. If it must grow, it may take `room`."""
        return self.places if end <= self.places else room

    def reach(self) -> int:
        """The length up to which steps need no other places."""
        return self.places

    def resize(self, places: int) -> None:
        """Only this layer is held twice meanwhile. If memory runs out, it stays as it was."""
        first = max(self.oldest, self.length - places)
        resized = [self._new_buffer(buffer, places) for buffer in self.buffers]
        for old, new in zip(self.buffers, resized, strict=True):
            position = first
            for span in self._spans(old, first, self.length):
                self._write_rows(new, position, span)
                position += len(span)
        self.buffers, self.places, self.oldest, self._has_lent_views = resized, places, first, False

    def unwritten(self, end: int) -> list[Tensor]:
        """The memory of the positions from `length` to `end`, if it may hold anything."""
        return [buffer[self.length * self.sequences : end * self.sequences] for buffer in self.buffers]

    def commit(self, positions: int) -> None:
        self.length += positions

    def note_writes(self, end: int) -> None:
        """The positions up to `end` may have been written, though they don't count."""

    def can_return_to(self, length: int) -> bool:
        """Whether it holds all that the token at this position would see."""
        return True

    def return_to(self, length: int) -> None:
        self.length = length
        self.oldest = min(self.oldest, length)

    def take_back(self, positions: int) -> None:
        if self._has_lent_views and positions:
            self.resize(self.places)  # Later tokens would overwrite what those views show.
        self.return_to(max(self.length - positions, 0))

    def read(self) -> Sequence[Tensor]:
        """The keys and the values that a later token can see, as `[sequences, KV heads, positions, head size]`."""
        self._has_lent_views = self.reads_in_place
        return [self._read_rows(buffer, self._first_read()).permute(1, 2, 0, 3) for buffer in self.buffers]

    def fill(self, tensors: Sequence[Tensor], length: int, places: int) -> None:
        """For a new cache. The tensors are like those of `read`, and end at position `length`."""
        self.resize(places)
        count = min(tensors[0].shape[2], places)
        step = max(_CONVERTED_ELEMENTS // tensors[0][:, :, :1].numel(), 1) if self.is_int8 else count
        for buffer, tensor in zip(self.buffers, tensors, strict=True):
            for index, rows in enumerate(tensor.permute(2, 0, 1, 3)[-count:].split(step)):
                self._write_rows(
                    buffer, length - count + index * step, int8_rows.encoded(rows) if self.is_int8 else rows
                )
        self.length = length
        self.oldest = length - count

    def _first_read(self) -> int:
        return 0

    def _new_buffer(self, like: Tensor, places: int) -> Tensor:
        buffer = like.new_empty(places * self.sequences, *like.shape[1:])
        if self.is_users:
            # Whoever saves a view saves its spare places too, where another conversation's keys may have been.
            buffer[self.length * self.sequences :].zero_()
        return buffer

    def _read_rows(self, buffer: Tensor, first: int) -> Tensor:
        spans = list(self._spans(buffer, first, self.length)) or [buffer[:0].view(0, self.sequences, *buffer.shape[2:])]
        if self.reads_in_place:
            return spans[0]
        if self.is_int8:
            step = max(_CONVERTED_ELEMENTS // self.place_bytes, 1)
            spans = [int8_rows.decoded(rows, self.dtype) for span in spans for rows in span.split(step)]
        return torch.cat(spans)

    def _write_rows(self, buffer: Tensor, position: int, rows: Tensor) -> None:
        spans = list(self._spans(buffer, position, position + len(rows)))
        for span, piece in zip(spans, rows.split(list(map(len, spans))), strict=True):
            span.copy_(piece)

    def _spans(self, buffer: Tensor, first: int, end: int) -> Iterator[Tensor]:
        """These positions as `[positions, sequences, KV heads, row]`, in two pieces if they wrap."""
        while first < end:
            by_place = buffer.view(-1, self.sequences, *buffer.shape[2:])
            start = first % len(by_place)
            span = by_place[start : start + end - first]
            first += len(span)
            yield span
