"""Makes the layers of a `DynamicCache` the decoder's. One that is ours already stays as it is."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DummyLayer

from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.cache.model_cache import ModelCache, room_for
from vllm_rocm._decode.forward import Decoder
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.cache.layers import FusedLayer, FusedRecurrentLayer
from vllm_rocm._transformers.generate.cache.paged import PagedKind
from vllm_rocm._transformers.generate.cache.recurrent import RecurrentKind
from vllm_rocm._transformers.layers.stock_code import is_stock

_UPDATES = "update", "update_conv_state", "update_recurrent_state", "update_compressed_states"


def own_layers(cache: Any) -> list[Any]:
    """Without the last ones, if those only stand for layers that read another's keys."""
    layers = list(cache.layers)
    while layers and type(layers[-1]) is DummyLayer:
        layers.pop()
    return layers


class Adoption:
    """Making one raises UnsupportedError if the decoder can't take the cache.

    Its tokens then stay as they are, though a layer that does not suit the decoder may have become a stock one.
    """

    def __init__(self, decoder: Decoder, cache: Any, sequences: int, angles: int, *, is_int8: bool) -> None:
        """`angles` is the number of a token's cosines and sines in the model's first rotation."""
        self._cache = cache
        self._device = decoder.like.device
        ngrams = decoder.ngram_layers
        self._kinds: list[Any] = [
            RecurrentKind(mixer, ngrams.get(index), decoder.like, sequences)
            if isinstance(mixer, DeltaNet)
            else PagedKind(mixer, decoder.like, sequences, is_int8, angles)
            for index, mixer in enumerate(decoder.cached_mixers)
        ]
        self._layers = own_layers(cache) or [kind.new_layer() for kind in self._kinds]
        if len(self._layers) != len(self._kinds):
            raise UnsupportedError("the cache does not hold one layer for each of the model's")
        if not any(isinstance(kind, PagedKind) for kind in self._kinds):
            raise UnsupportedError("the model has no layer with attention")
        owners = [cache, *{type(layer): layer for layer in self._layers}.values()]
        owners += (layer for layer in self._layers if not vars(layer).keys().isdisjoint(_UPDATES))
        if not all(is_stock(getattr(owner, name, None)) for owner in owners for name in _UPDATES):
            raise UnsupportedError("the cache's update has been replaced")
        self.length = int(cache.get_seq_length())
        for layer, kind in zip(self._layers, self._kinds, strict=True):
            if type(layer) not in kind.classes:
                raise UnsupportedError(f"the cache has a {type(layer).__name__} that the decoder does not know")
            if isinstance(layer, FusedLayer) and not (layer.is_intact() and kind.suits(layer.store)):
                layer.to_stock()
            kind.check(layer, self.length)

    def adopt(self, *, is_users: bool) -> ModelCache:
        """A stock layer's keys are copied, and dropped before the next layer's are."""
        pairs = list(zip(self._layers, self._kinds, strict=True))
        paged = {
            index: kind.store_of(layer) for index, (layer, kind) in enumerate(pairs) if isinstance(kind, PagedKind)
        }
        room = room_for(self.length, sum(store.place_bytes for store in paged.values()))
        unset: list[Tensor] = []
        self._cache.layers[: len(self._layers)] = self._layers
        try:
            for index, (layer, kind) in enumerate(pairs):
                if index in paged:
                    kind.adopt(layer, self.length, paged[index], room)
                else:
                    kind.adopt(layer, self.length, unset)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"vllm_rocm ran out of memory on {self._device} while it took over the cache, so no more tokens "
                f"would fit. The cache holds {self.length}, and can be continued"
            ) from error
        finally:
            for dtype in {state.dtype for state in unset}:
                torch_internals.zero_all([state for state in unset if state.dtype == dtype])
        recurrent = [layer for layer in self._layers if isinstance(layer, FusedRecurrentLayer)]
        for layer in recurrent:
            for store in filter(None, (layer.store, layer.store.ngrams)):
                if layer.record_past and not store.records_past:
                    store.record_past()
        ngrams = (layer.store.ngrams for layer in recurrent if layer.store.ngrams)
        return ModelCache([*(layer.store for layer in self._layers), *ngrams], is_users=is_users)
