"""Takes over a layer of a `DynamicCache` that holds keys and values."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer, DynamicSlidingWindowLayer

from vllm_rocm import _plan
from vllm_rocm._decode.blocks.attention import Attention, LatentAttention
from vllm_rocm._decode.blocks.indexed_attention import IndexedAttention
from vllm_rocm._decode.blocks.kinds import PagedMixer
from vllm_rocm._decode.cache.indexed import IndexedCache
from vllm_rocm._decode.cache.latent import LatentCache
from vllm_rocm._decode.cache.paged import PagedCache
from vllm_rocm._decode.cache.window import WindowCache
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.cache.checks import OTHER_TOKENS, require_tensor
from vllm_rocm._transformers.generate.cache.layers import (
    INDEXER,
    FusedIndexedLayer,
    FusedKVLayer,
    FusedLayer,
    FusedWindowLayer,
)


class PagedKind(NamedTuple):
    mixer: PagedMixer
    like: Tensor
    sequences: int
    wants_int8: bool
    angles: int  # The cosines and sines of a token, which an indexer caches.

    @property
    def classes(self) -> tuple[type, ...]:
        if isinstance(self.mixer, IndexedAttention):
            return DynamicCompressedLayer, FusedIndexedLayer
        return DynamicLayer, DynamicSlidingWindowLayer, FusedKVLayer, FusedWindowLayer

    def new_layer(self) -> Any:
        return self.classes[0]()

    def suits(self, store: PagedCache) -> bool:
        """The cache may come from another model, or from this one before it was changed."""
        held = store.sequences, store.dtype, store.buffers[0].device, store.heads, store.is_int8
        wanted = self.sequences, self.like.dtype, self.like.device, self._heads(), self._is_int8()
        return held == wanted and getattr(store, "index_layout", None) == self._index_layout()

    def check(self, layer: Any, length: int) -> None:
        window = layer.sliding_window if layer.is_sliding else None
        if window not in (None, self.mixer.window) or window == 1:
            raise UnsupportedError("the cache's window is not the model's")
        if layer.get_seq_length() != length:
            raise UnsupportedError(OTHER_TOKENS)
        if not length or isinstance(layer, FusedLayer):
            return
        count = layer.keys.shape[2]
        if not min(length, (window or math.inf) - 1) <= count <= length:
            raise UnsupportedError(OTHER_TOKENS)
        for tensor, (heads, size) in zip((layer.keys, layer.values), self._heads(), strict=True):
            require_tensor(tensor, (self.sequences, heads, count, size), self.like.dtype, self.like)
        if layout := self._index_layout():
            head, angles, block_size = layout
            block_keys = layer.compressed_states.get(INDEXER)
            blocks = 0 if block_keys is None else max(block_keys.shape[1], length // block_size)
            require_tensor(block_keys, (self.sequences, blocks, head), self.like.dtype, self.like)
            tail = layer.compression_tails.get(INDEXER)
            require_tensor(tail, (self.sequences, block_size, head + 2 * angles), self.like.dtype, self.like)

    def store_of(self, layer: Any) -> PagedCache:
        """It is empty, unless the layer is ours already."""
        if isinstance(layer, FusedLayer):
            return layer.store
        (heads, key_size), (_, value_size) = self._heads()
        if isinstance(self.mixer, LatentAttention):
            return LatentCache(self.like, self.sequences, key_size, value_size)
        make: Callable[..., PagedCache] = PagedCache
        if layout := self._index_layout():
            make = functools.partial(IndexedCache, *layout)
        elif layer.is_sliding:
            make = functools.partial(WindowCache, layer.sliding_window)
        return make(self.like, self.sequences, heads, [key_size, value_size], is_int8=self._is_int8())

    def adopt(self, layer: Any, length: int, store: PagedCache, room: int) -> None:
        if isinstance(store, WindowCache):
            store.records_past = layer.record_past
        if isinstance(layer, FusedLayer):
            layer.release_copies()
            return
        if length:
            store.oldest = length - layer.keys.shape[2]
            store.fill([layer.keys.detach(), layer.values.detach()], length, store.places_for(length + 1, 1, room))
        layer.device = self.like.device
        layer.is_initialized = True
        if not isinstance(store, IndexedCache):
            (FusedWindowLayer if layer.is_sliding else FusedKVLayer).take_over(layer, store)
            return
        if length:
            # transformers holds each cosine and each sine twice.
            head, angles, _ = store.index_layout
            keys, cosines, _, sines, _ = layer.compression_tails[INDEXER].detach().split([head, *[angles // 2] * 4], 2)
            store.fill_index(layer.compressed_states[INDEXER].detach(), torch.cat([keys, cosines, sines], 2))
        layer.compression_history.clear()  # It would lack the decoder's tokens.
        FusedIndexedLayer.take_over(layer, store)

    def _attention(self) -> Attention | LatentAttention:
        return self.mixer.attention if isinstance(self.mixer, IndexedAttention) else self.mixer

    def _heads(self) -> tuple[tuple[int, int], ...]:
        """The heads and the head size of transformers' keys, and of its values."""
        attention = self._attention()
        if isinstance(attention, LatentAttention):
            return (1, len(attention.latent_norm.weight)), (1, attention.rotated)
        return ((attention.kv_heads, attention.head),) * 2

    def _is_int8(self) -> bool:
        attention = self._attention()
        return self.wants_int8 and isinstance(attention, Attention) and attention.head <= _plan.MAX_INT8_HEAD

    def _index_layout(self) -> tuple[int, int, int] | None:
        if not isinstance(self.mixer, IndexedAttention):
            return None
        return self.mixer.indexer.head, self.angles, self.mixer.indexer.block_size
