"""Makes the layers of a `DynamicCache` the decoder's. One that is ours already stays as it is."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from vllm_rocm import _plan
from vllm_rocm._decode.blocks.attention import Attention, LatentAttention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.blocks.kinds import Mixer
from vllm_rocm._decode.cache.latent import LatentCache
from vllm_rocm._decode.cache.model_cache import ModelCache, room_for
from vllm_rocm._decode.cache.paged import PagedCache
from vllm_rocm._decode.cache.recurrent import RecurrentCache
from vllm_rocm._decode.cache.window import WindowCache
from vllm_rocm._decode.forward import Decoder
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.cache.layers import (
    FusedKVLayer,
    FusedLayer,
    FusedRecurrentLayer,
    FusedWindowLayer,
)
from vllm_rocm._transformers.layers.stock_code import is_stock

_KV_CLASSES = DynamicLayer, DynamicSlidingWindowLayer, FusedKVLayer, FusedWindowLayer
_RECURRENT_CLASSES = LinearAttentionLayer, FusedRecurrentLayer
_UPDATES = "update", "update_conv_state", "update_recurrent_state"
_OTHER_TOKENS = "the cache's layers hold different numbers of tokens"
_OTHER_SHAPE = "the cache's tensors are not of this model and this batch"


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

    def __init__(self, decoder: Decoder, cache: Any, sequences: int, *, is_int8: bool) -> None:
        self._cache = cache
        self._mixers = decoder.cached_mixers
        self._like = decoder.like
        self._sequences = sequences
        self._is_int8 = is_int8
        self._layers = own_layers(cache) or [DynamicLayer() for _ in self._mixers]
        if len(self._layers) != len(self._mixers):
            raise UnsupportedError("the cache does not hold one layer for each of the model's")
        if all(isinstance(mixer, DeltaNet) for mixer in self._mixers):
            raise UnsupportedError("the model has no layer with attention")
        owners = [cache, *{type(layer): layer for layer in self._layers}.values()]
        owners += (layer for layer in self._layers if not vars(layer).keys().isdisjoint(_UPDATES))
        if not all(is_stock(getattr(owner, name, None)) for owner in owners for name in _UPDATES):
            raise UnsupportedError("the cache's update has been replaced")
        self.length = int(cache.get_seq_length())
        for layer, mixer in zip(self._layers, self._mixers, strict=True):
            self._check(layer, mixer)

    def adopt(self, *, is_users: bool) -> ModelCache:
        """A stock layer's keys are copied, and dropped before the next layer's are."""
        stores = []
        unset: list[Sequence[Tensor]] = []  # The states of each new recurrent layer.
        paged = {
            index: layer.store if isinstance(layer, FusedLayer) else self._new_paged(layer, mixer)
            for index, (layer, mixer) in enumerate(zip(self._layers, self._mixers, strict=True))
            if not isinstance(mixer, DeltaNet)
        }
        room = room_for(self.length, sum(store.place_bytes for store in paged.values()))
        self._cache.layers[: len(self._layers)] = self._layers
        try:
            for index, (layer, mixer) in enumerate(zip(self._layers, self._mixers, strict=True)):
                if isinstance(mixer, DeltaNet):
                    self._adopt_recurrent(layer, mixer, unset.append)
                else:
                    self._adopt_paged(layer, paged[index], room)
                stores.append(layer.store)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"vllm_rocm ran out of memory on {self._like.device} while it took over the cache, so no more tokens "
                f"would fit. The cache holds {self.length}, and can be continued"
            ) from error
        finally:
            for same_dtype in zip(*unset, strict=True):
                torch_internals.zero_all(list(same_dtype))
        for layer, store in zip(self._layers, stores, strict=True):
            if isinstance(store, RecurrentCache) and layer.record_past and not store.records_past:
                store.record_past()
        return ModelCache(stores, is_users=is_users)

    def _check(self, layer: Any, mixer: Mixer) -> None:
        is_recurrent = isinstance(mixer, DeltaNet)
        if type(layer) not in (_RECURRENT_CLASSES if is_recurrent else _KV_CLASSES):
            raise UnsupportedError(f"the cache has a {type(layer).__name__} that the decoder does not know")
        if isinstance(layer, FusedLayer) and not (layer.is_intact() and self._suits(layer.store, mixer)):
            layer.to_stock()
        held: Any = layer
        if isinstance(mixer, DeltaNet):
            self._check_recurrent(held, mixer)
            return
        window = held.sliding_window if held.is_sliding else None
        if window not in (None, mixer.window) or window == 1:
            raise UnsupportedError("the cache's window is not the model's")
        if held.get_seq_length() != self.length:
            raise UnsupportedError(_OTHER_TOKENS)
        if self.length and not isinstance(layer, FusedLayer):
            count = held.keys.shape[2]
            if not min(self.length, (window or math.inf) - 1) <= count <= self.length:
                raise UnsupportedError(_OTHER_TOKENS)
            for tensor, (heads, size) in zip((held.keys, held.values), _heads_of(mixer), strict=True):
                self._require(tensor, (self._sequences, heads, count, size), self._like.dtype)

    def _check_recurrent(self, layer: Any, mixer: DeltaNet) -> None:
        if layer.has_previous_state[0] != bool(self.length) and not isinstance(layer, FusedLayer):
            raise UnsupportedError(_OTHER_TOKENS)
        if isinstance(layer, FusedLayer):
            if layer.store.length != self.length:
                raise UnsupportedError(_OTHER_TOKENS)
        elif self.length:
            conv_shape, shape = mixer.state_shapes(self._sequences)
            self._require(layer.conv_states[0], (*conv_shape[:2], layer.conv_states[0].shape[-1]), self._like.dtype)
            self._require(layer.recurrent_states[0], shape, layer.recurrent_states[0].dtype)

    def _require(self, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self._like.device):
            raise UnsupportedError(_OTHER_SHAPE)

    def _suits(self, store: Any, mixer: Mixer) -> bool:
        """The cache may come from another model, or from this one before it was changed."""
        if isinstance(mixer, DeltaNet):
            first = store.states[0]
            layout = tuple(state.shape for state in store.states) == mixer.state_shapes(self._sequences)
            return layout and (first.dtype, first.device) == (self._like.dtype, self._like.device)
        wanted = self._sequences, self._like.dtype, self._like.device, _heads_of(mixer), self._stores_int8(mixer)
        return (store.sequences, store.dtype, store.buffers[0].device, store.heads, store.is_int8) == wanted

    def _stores_int8(self, mixer: Attention | LatentAttention) -> bool:
        return self._is_int8 and isinstance(mixer, Attention) and mixer.head <= _plan.MAX_INT8_HEAD

    def _new_paged(self, layer: Any, mixer: Attention | LatentAttention) -> PagedCache:
        (heads, key_size), (_, value_size) = _heads_of(mixer)
        if isinstance(mixer, LatentAttention):
            return LatentCache(self._like, self._sequences, key_size, value_size)
        make = functools.partial(WindowCache, layer.sliding_window) if layer.is_sliding else PagedCache
        return make(self._like, self._sequences, heads, [key_size, value_size], is_int8=self._stores_int8(mixer))

    def _adopt_paged(self, layer: Any, store: PagedCache, room: int) -> None:
        if isinstance(store, WindowCache):
            store.records_past = layer.record_past
        if isinstance(layer, FusedLayer):
            layer.release_copies()
            return
        if self.length:
            store.oldest = self.length - layer.keys.shape[2]
            store.fill(
                [layer.keys.detach(), layer.values.detach()], self.length, store.places_for(self.length + 1, 1, room)
            )
        layer.device = self._like.device
        layer.is_initialized = True
        (FusedWindowLayer if layer.is_sliding else FusedKVLayer).take_over(layer, store)

    def _adopt_recurrent(self, layer: Any, mixer: DeltaNet, needs_zeros: Callable[[Sequence[Tensor]], None]) -> None:
        if isinstance(layer, FusedLayer):
            layer.store.recurrence = mixer.recurrence
            return
        conv_shape, shape = mixer.state_shapes(self._sequences)
        states = self._like.new_empty(conv_shape), self._like.new_empty(shape, dtype=torch.float32)
        if self.length:
            # While it records its past, transformers keeps more inputs of the convolution, or fewer.
            inputs = layer.conv_states[0]
            states[0].copy_(torch.nn.functional.pad(inputs, (conv_shape[2] - inputs.shape[2], 0)))
            states[1].copy_(layer.recurrent_states[0])
        else:
            needs_zeros(states)
        layer.conv_states[0], layer.recurrent_states[0] = states
        layer.conv_kernel_size[0] = conv_shape[2]
        layer.dtype, layer.device = self._like.dtype, self._like.device
        for flags in (
            layer.is_conv_states_initialized,
            layer.is_recurrent_states_initialized,
            layer.has_previous_state,
        ):
            flags[0] = True
        if layer.record_past:
            layer.recurrent_states_history[0] = []
        FusedRecurrentLayer.take_over(layer, RecurrentCache(mixer.recurrence, mixer.widths, states, self.length))


def _heads_of(mixer: Attention | LatentAttention) -> tuple[tuple[int, int], ...]:
    """The heads and the head size of transformers' keys, and of its values."""
    if isinstance(mixer, LatentAttention):
        return (1, len(mixer.latent_norm.weight)), (1, mixer.rotated)
    return ((mixer.kv_heads, mixer.head),) * 2
