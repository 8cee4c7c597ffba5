"""The layers of a `DynamicCache` whose tokens are in the decoder's caches.

Each is a subclass of transformers' own, and shows what that would. Reading, copying and cropping leave it ours.
Any other change, such as a stock model's next token, first turns it back into the stock class, in place.
"""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from vllm_rocm._decode.cache.indexed import IndexedCache
from vllm_rocm._decode.cache.recurrent import RecurrentCache
from vllm_rocm._runtime.write_watch import WriteWatch

INDEXER = "indexer"  # The name of an indexer's states in their layer.


class FusedLayer(ABC):
    """Goes before a stock class, which is its last base."""

    store: Any
    _SHOWN: ClassVar[tuple[str, ...]]  # The stock attributes that come from `store`.

    @classmethod
    def take_over(cls, layer: Any, store: Any) -> None:
        for name in cls._SHOWN:
            vars(layer).pop(name, None)
        layer.store = store
        layer.__class__ = cls

    @abstractmethod
    def is_intact(self) -> bool:
        """Whether `store` still holds what the layer shows."""

    def to_stock(self) -> None:
        state = self._stock_state()
        self.__class__ = type(self).__bases__[-1]
        self.__dict__ = state

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0 or not self.is_intact():
            self.to_stock()
            self.crop(tokens_to_remove)
        else:
            self.release_copies()
            with torch.inference_mode(False), torch.no_grad():
                self._take_back(-int(tokens_to_remove))

    def _take_back(self, positions: int) -> None:
        self.store.take_back(positions)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds only transformers' classes. torch would store all the memory that a view lies in."""
        state = self._stock_state()
        state |= {
            name: state[name].clone(memory_format=torch.contiguous_format)
            for name in ("keys", "values")
            if name in state
        }
        arguments = [state["sliding_window"]] if "sliding_window" in state else []
        return type(self).__bases__[-1], tuple(arguments), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        is_intact = self.is_intact()
        copied: Any = object.__new__(type(self) if is_intact else type(self).__bases__[-1])
        state = self._settings() | {"store": self.store} if is_intact else self._stock_state()
        with torch.inference_mode(False):
            copied.__dict__ = copy.deepcopy(state, memo)
        return copied

    def release_copies(self) -> None:
        """Comes before a change to `store`. What was read earlier is then no longer the cache, as in transformers."""
        self.__dict__.pop("_lent", None)

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("store", "_lent")}

    @abstractmethod
    def _stock_state(self) -> dict[str, Any]:
        """The attributes that the stock class would have."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._SHOWN:
            self.to_stock()
        object.__setattr__(self, name, value)


class _LentCopies(NamedTuple):
    """The keys and the values as they were read, where the store can't show views."""

    length: int  # Of the store at that time. Another thread may read while a call adds tokens.
    tensors: Sequence[Tensor]
    watches: Sequence[WriteWatch]


class FusedKVLayer(FusedLayer, DynamicLayer):
    _SHOWN: ClassVar[tuple[str, ...]] = ("keys", "values")
    _lent: _LentCopies | None = None

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return self._read()[0]

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._read()[1]

    def get_seq_length(self) -> int:
        return self.store.length

    def is_intact(self) -> bool:
        lent = self._current_copies()
        return lent is None or not any(map(WriteWatch.has_seen_a_write, lent.watches, lent.tensors))

    def _current_copies(self) -> _LentCopies | None:
        lent = self._lent
        return lent if lent is not None and lent.length == self.store.length else None

    def _read(self) -> Sequence[Tensor]:
        if self.store.reads_in_place:
            return self.store.read()
        if (lent := self._current_copies()) is None:
            length = self.store.length
            tensors = self.store.read()
            lent = self._lent = _LentCopies(length, tensors, list(map(WriteWatch, tensors)))
        return lent.tensors

    def _stock_state(self) -> dict[str, Any]:
        lent = self._current_copies()
        keys, values = self.store.read() if lent is None else lent.tensors
        return self._settings() | {"keys": keys, "values": values}


class FusedWindowLayer(FusedKVLayer, DynamicSlidingWindowLayer):
    _SHOWN = ("keys", "values", "cumulative_length")

    @property
    def cumulative_length(self) -> int:  # type: ignore[override]
        return self.store.length

    def _stock_state(self) -> dict[str, Any]:
        return super()._stock_state() | {"cumulative_length": self.store.length}


class FusedIndexedLayer(FusedKVLayer, DynamicCompressedLayer):
    """transformers changes the indexer's states in place, so whoever asks for those gets a stock layer's."""

    store: IndexedCache
    _SHOWN = ("keys", "values", "compressed_states", "compression_tails")

    @property
    def compressed_states(self) -> dict[str, Tensor]:  # type: ignore[override]
        self.to_stock()
        return self.compressed_states

    @property
    def compression_tails(self) -> dict[str, Tensor]:  # type: ignore[override]
        self.to_stock()
        return self.compression_tails

    def _stock_state(self) -> dict[str, Any]:
        if not self.store.length:
            return super()._stock_state() | {"compressed_states": {}, "compression_tails": {}}
        block_keys, tail = self.store.read_index()
        head, angles, _ = self.store.index_layout
        keys, cosines, sines = tail.split([head, angles // 2, angles // 2], 2)
        tail = torch.cat([keys, cosines, cosines, sines, sines], 2)
        index = {"compressed_states": {INDEXER: block_keys}, "compression_tails": {INDEXER: tail}}
        return super()._stock_state() | index


class FusedRecurrentLayer(FusedLayer, LinearAttentionLayer):
    """Its states are transformers' own tensors. Their count of tokens is kept on the host, where it costs no launch."""

    store: RecurrentCache
    _SHOWN = ("cumulative_length_linear",)

    @property
    def cumulative_length_linear(self) -> Tensor:  # type: ignore[override]
        """transformers changes this in place, and does so whenever it changes the states."""
        self.to_stock()
        return self.cumulative_length_linear

    def get_seq_length(self) -> Any:
        return torch.tensor(self.store.length, device="cpu")

    def is_intact(self) -> bool:
        conv_state, state = self.store.states
        conv_states = conv_state, *(self.store.ngrams.states if self.store.ngrams else ())
        return self.recurrent_states[0] is state and all(map(operator.is_, self.conv_states.values(), conv_states))

    def _take_back(self, positions: int) -> None:
        super()._take_back(positions)
        if self.store.ngrams:
            self.store.ngrams.take_back(positions)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove < 0 and not self.is_intact():
            raise RuntimeError("can't crop: a recurrent layer's states were replaced after its past was recorded")
        super().crop(tokens_to_remove)

    def _stock_state(self) -> dict[str, Any]:
        state = self._settings() | {"cumulative_length_linear": self.get_seq_length().to(self.device)}
        if not self.is_intact() or not (past := self.store.states_before_steps()):
            return state
        # To take steps back, transformers keeps every input of the convolution, and the state before each step.
        histories = [[conv_state for conv_state, _ in (*past, self.store.states)]]
        if ngrams := self.store.ngrams:
            histories += map(list, zip(*ngrams.states_before_steps(), ngrams.states, strict=True))
        inputs = (torch.cat([first, *(each[..., -1:] for each in later)], -1) for first, *later in histories)
        return state | {
            "conv_states": self.conv_states | dict(enumerate(inputs)),
            "recurrent_states_history": self.recurrent_states_history | {0: [each for _, each in past]},
        }
