"""The layers of a transformers cache. Each kind moves what it holds into the decoder's workspace, and back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from vllm_rocm._decode.blocks.attention import LatentAttention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.cache.paged import KVBuffer
from vllm_rocm._decode.forward import Decoder
from vllm_rocm._decode.workspace import CacheSpec
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.layers.deltanet import count_tokens, why_not_states
from vllm_rocm._transformers.layers.stock_code import is_stock


class KVCacheLayer:
    def __init__(self, layer: Any, mixer: Any, length: int) -> None:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or getattr(layer, "record_past", False):
            raise UnsupportedError(f"the cache has a {type(layer).__name__} that the decoder does not know")
        if not is_stock(layer.update):
            raise UnsupportedError("the cache's update has been replaced")
        self._limit = layer.sliding_window if layer.is_sliding else None
        if self._limit not in (None, mixer.window) or self._limit == 1:
            raise UnsupportedError("the cache's window is not the model's")
        if layer.get_seq_length() != length or layer.keys.shape[2] != min(length, (self._limit or math.inf) - 1):
            raise UnsupportedError("the cache's layers hold different numbers of tokens")
        self.layer = layer
        self._mixer = mixer
        self._length = length

    def spec(self) -> CacheSpec:
        return CacheSpec([self.layer.keys, self.layer.values], self._limit, [])

    def move_into(self, kv_buffers: Sequence[KVBuffer], buffers: Sequence[Tensor]) -> None:
        for kv, tokens in zip(kv_buffers, (self.layer.keys, self.layer.values), strict=True):
            kv.write(tokens, self._length)

    def forget(self) -> None:
        self.layer.keys = self.layer.values = None

    def refill(self, kv_buffers: Sequence[KVBuffer], buffers: Sequence[Tensor], steps: int, *, copy: bool) -> None:
        self.layer.keys, self.layer.values = (kv.read(self._length + steps, copy=copy) for kv in kv_buffers)
        if self.layer.is_sliding:
            self.layer.cumulative_length = self._length + steps


class LatentCacheLayer(KVCacheLayer):
    """transformers holds the latents as keys, and their rotated parts as values. One KV buffer holds both."""

    def __init__(self, layer: Any, mixer: Any, length: int) -> None:
        super().__init__(layer, mixer, length)
        self._latent = len(mixer.latent_norm.weight)
        if layer.keys.shape[1::2] != (1, self._latent):
            raise UnsupportedError("the cache does not hold latents")

    def spec(self) -> CacheSpec:
        keys = self.layer.keys
        row = keys.new_empty(len(keys), 1, 0, self._latent + self.layer.values.shape[3])
        heads, unrotated = self._mixer.heads, self._mixer.unrotated
        values = self._mixer.expand_kv.weight.m // heads - unrotated
        shapes = (heads, self._latent, unrotated), (heads, values, self._latent)
        return CacheSpec([row], None, [(shape, keys.dtype) for shape in shapes])

    def move_into(self, kv_buffers: Sequence[KVBuffer], buffers: Sequence[Tensor]) -> None:
        """The weights are absorbed afresh for each run, so they follow any change to the model's."""
        kv_buffers[0].write(torch.cat([self.layer.keys, self.layer.values], 3), self._length)
        for buffer, weights in zip(buffers, self._mixer.absorbed_weights(), strict=True):
            buffer.copy_(weights)

    def refill(self, kv_buffers: Sequence[KVBuffer], buffers: Sequence[Tensor], steps: int, *, copy: bool) -> None:
        rows = kv_buffers[0].read(self._length + steps, copy=copy)
        self.layer.keys, self.layer.values = rows.tensor_split([self._latent], 3)


class RecurrentCacheLayer:
    def __init__(self, layer: Any) -> None:
        if reason := why_not_states(layer):
            raise UnsupportedError(reason)
        if not layer.has_previous_state[0]:
            raise UnsupportedError("the cache's layers hold different numbers of tokens")
        self.layer = layer

    def spec(self) -> CacheSpec:
        return CacheSpec([], None, [(state.shape, state.dtype) for state in self._states()])

    def move_into(self, kv_buffers: Sequence[KVBuffer], buffers: Sequence[Tensor]) -> None:
        for buffer, state in zip(buffers, self._states(), strict=True):
            buffer.copy_(state)

    def forget(self) -> None:
        self.layer.conv_states[0] = self.layer.recurrent_states[0] = None

    def refill(self, kv_buffers: Sequence[KVBuffer], buffers: Sequence[Tensor], steps: int, *, copy: bool) -> None:
        if self.layer.conv_states[0] is None:
            states = [buffer.clone() if copy else buffer for buffer in buffers]
            self.layer.conv_states[0], self.layer.recurrent_states[0] = states
            count_tokens(self.layer, steps)

    def _states(self) -> tuple[Tensor, Tensor]:
        return self.layer.conv_states[0], self.layer.recurrent_states[0]


def cache_layers_of(decoder: Decoder, cache: Any, length: int) -> Iterator[KVCacheLayer | RecurrentCacheLayer]:
    """Raises UnsupportedError for a layer that the decoder can't take over."""
    if len(cache.layers) != len(decoder.layers) or length == 0:
        raise UnsupportedError("the cache does not hold one layer for each of the model's")
    if not is_stock(cache.update):
        raise UnsupportedError("the cache's update has been replaced")
    for held, layer in zip(cache.layers, decoder.layers, strict=True):
        if isinstance(layer.mixer, DeltaNet):
            yield RecurrentCacheLayer(held)
        else:
            yield (LatentCacheLayer if isinstance(layer.mixer, LatentAttention) else KVCacheLayer)(
                held, layer.mixer, length
            )
