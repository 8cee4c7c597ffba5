"""The layers of a `DynamicCache` whose tokens are in the decoder's caches.

Each is a subclass of transformers' own, and shows what that would. Reading, copying and cropping leave it ours.
Any other change, such as a stock model's next token, first turns it back into the stock class, in place.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from vllm_rocm._decode.cache.recurrent import RecurrentCache
from vllm_rocm._runtime.write_watch import WriteWatch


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
            with torch.inference_mode(False), torch.no_grad():
                self.store.take_back(-int(tokens_to_remove))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds only transformers' classes."""
        return object.__new__, (type(self).__bases__[-1],), self._stock_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        is_intact = self.is_intact()
        copied: Any = object.__new__(type(self) if is_intact else type(self).__bases__[-1])
        with torch.inference_mode(False):
            copied.__dict__ = copy.deepcopy(vars(self) if is_intact else self._stock_state(), memo)
        return copied

    def _stock_state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("store", "_lent")}
        return state | {name: self._shown(name) for name in self._SHOWN}

    def _shown(self, name: str) -> Any:
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._SHOWN:
            self.to_stock()
        object.__setattr__(self, name, value)


class FusedKVLayer(FusedLayer, DynamicLayer):
    _SHOWN: ClassVar[tuple[str, ...]] = ("keys", "values")
    # Where the store can't show views: the copies that were read, each with a watch for writes to it.
    _lent: tuple[tuple[Tensor, WriteWatch], ...] = ()

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return self._read()[0]

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._read()[1]

    def get_seq_length(self) -> int:
        return self.store.length

    def is_intact(self) -> bool:
        if any(watch.has_seen_a_write(tensor) for tensor, watch in self._lent):
            return False
        self.__dict__.pop("_lent", None)
        return True

    def _read(self) -> Any:
        if self.store.reads_in_place:
            return self.store.read()
        if not self._lent:
            self._lent = tuple((tensor, WriteWatch(tensor)) for tensor in self.store.read())
        return [tensor for tensor, _ in self._lent]


class FusedWindowLayer(FusedKVLayer, DynamicSlidingWindowLayer):
    _SHOWN = ("keys", "values", "cumulative_length")

    @property
    def cumulative_length(self) -> int:  # type: ignore[override]
        return self.store.length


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
        return self.conv_states[0] is conv_state and self.recurrent_states[0] is state

    def _shown(self, name: str) -> Tensor:
        return self.get_seq_length().to(self.device)
