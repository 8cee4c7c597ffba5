"""The caches of all of a model's layers, which grow and advance together."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from vllm_rocm._decode.batch import PagedOperands, RecurrentOperands
from vllm_rocm._decode.cache.ngram import NGramCache
from vllm_rocm._decode.cache.paged import PagedCache
from vllm_rocm._decode.cache.recurrent import StateCache, TokenPlaces
from vllm_rocm._runtime import torch_internals

# A cache grows by this share of its length, and at least by about so many bytes. Each growth copies it, layer by layer.
GROWTH_SHARE = 1 / 20
_GROWTH_BYTES = 128 << 20
_MIN_GROWTH = 32
_MAX_GROWTH = 512

# torch keeps the buffers that were outgrown, and can't use them for larger ones. So many bytes are given back.
_OUTGROWN_BYTES = 512 << 20

Operands = Sequence[tuple[Tensor | None, ...]]


def room_for(end: int, position_bytes: int) -> int:
    """The places of a cache that has just grown to hold the positions up to `end`."""
    least = min(max(_GROWTH_BYTES // max(position_bytes, 1), _MIN_GROWTH), _MAX_GROWTH)
    return end + max(int(end * GROWTH_SHARE), least)


class ModelCache:
    def __init__(self, layers: Sequence[PagedCache | StateCache], *, is_users: bool) -> None:
        """A cache that `is_users` outlives its call, and so must stay true if that fails.

        Each mixer has one of the `layers`, and those of any n-gram layers come last.
        """
        self.layers = layers
        self.is_users = is_users
        self.paged = [layer for layer in layers if isinstance(layer, PagedCache)]
        self.recurrent = [layer for layer in layers if isinstance(layer, StateCache)]
        self.ngrams = [layer for layer in layers if isinstance(layer, NGramCache)]
        self.sequences = self.paged[0].sequences
        self.device = self.paged[0].buffers[0].device
        for layer in self.paged:
            layer.is_users = is_users

    @property
    def length(self) -> int:
        return self.layers[0].length

    def reserve(self, end: int, span: int) -> int:
        """Makes room for passes of up to `span` positions until `end`. Returns how far that room reaches."""
        room = room_for(end, sum(layer.place_bytes for layer in self.paged))
        outgrown = 0
        for layer in self.paged:
            if (places := layer.places_for(end, span, room)) != layer.places:
                outgrown += layer.places * layer.place_bytes
                layer.resize(places)
            if outgrown > _OUTGROWN_BYTES and self.device.type == "cuda":
                torch.cuda.empty_cache()
                outgrown = 0
        return min(layer.reach() for layer in self.paged)

    def release_spare_places(self) -> None:
        """For after a failure. What it reserved for tokens that never came would be missed by the next call."""
        room = room_for(self.length, sum(layer.place_bytes for layer in self.paged))
        for layer in self.paged:
            if layer.places > room:
                with contextlib.suppress(torch.OutOfMemoryError):
                    layer.resize(room)

    def note_padding(self, visible: Tensor | None) -> None:
        for layer in self.paged:
            layer.note_padding(visible)

    def clear_padding(self, end: int) -> None:
        """Padding is never written, and a stock model that continues the cache would spread a NaN from there."""
        if spans := [span for layer in self.paged for span in layer.unwritten(end)]:
            torch_internals.zero_all(spans)

    def wraps(self) -> list[int | None]:
        """The different places at which layers wrap. Those that wrap alike share their table and their slots."""
        return list(dict.fromkeys(layer.wraps_at for layer in self.paged))

    def operands(self, indices: Mapping[int | None, tuple[Tensor, Tensor]], rows: int) -> Operands:
        """`indices` has a table and the slots for each of `wraps`."""
        operands: list[tuple[Tensor | None, ...]] = []
        for layer in self.layers:
            if isinstance(layer, PagedCache):
                k, v = layer.operands()
                operands.append((*PagedOperands(k, v, *indices[layer.wraps_at]), *layer.extra_operands()))
            else:
                conv_state, state = layer.states
                operands.append(RecurrentOperands(conv_state, state, layer.new_log(rows)))
        return operands

    def keep_logs(self, operands: Operands, places: TokenPlaces) -> None:
        for layer, used in zip(self.layers, operands, strict=True):
            if isinstance(layer, StateCache) and isinstance(used, RecurrentOperands) and used.log is not None:
                layer.keep(used.log, places)

    def commit(self, positions: int) -> None:
        """Keys beyond a layer's length count for nothing, so a pass is not in the cache before this."""
        for layer in self.layers:
            layer.commit(positions)

    def note_writes(self, end: int) -> None:
        """The positions up to `end` may have been written, though they don't count."""
        for layer in self.paged:
            layer.note_writes(end)

    @contextlib.contextmanager
    def taken_back(self) -> Iterator[None]:
        """For a few steps, which leave no mark."""
        length = self.length
        saved = self._saved_states()
        yield
        self._return_to(length, saved)

    @contextlib.contextmanager
    def restored_on_failure(self, span: int) -> Iterator[None]:
        """For passes of up to `span` positions. If they fail, a user's cache goes back to the tokens that it had.

        Where a window has already forgotten some of those, it keeps the positions that were committed instead.
        """
        start = self.length
        saved = self._saved_states() if self.is_users and start else []
        try:
            yield
        except BaseException:
            committed = min(layer.length for layer in self.layers)
            self.note_writes(committed + span)
            length = start if all(layer.can_return_to(start) for layer in self.paged) else committed
            if self.recurrent and (length != start or not saved):
                length = 0
            self._return_to(length, saved)
            raise

    def _state_lists(self) -> list[list[Tensor]]:
        """torch copies a list in one launch only if it has one dtype."""
        states = [state for layer in self.recurrent for state in layer.states]
        dtypes = dict.fromkeys(state.dtype for state in states)
        return [[state for state in states if state.dtype == dtype] for dtype in dtypes]

    def _saved_states(self) -> list[list[Tensor]]:
        saved = []
        for kind in self._state_lists():
            saved.append(list(map(torch.empty_like, kind)))
            torch_internals.copy_all(saved[-1], kind)
        return saved

    def _return_to(self, length: int, saved: list[list[Tensor]]) -> None:
        for index, kind in enumerate(self._state_lists()):
            if length:
                torch_internals.copy_all(kind, saved[index])
            else:
                torch_internals.zero_all(kind)
        for layer in self.layers:
            layer.return_to(length)
