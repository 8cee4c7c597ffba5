"""Takes over the layer of a `DynamicCache` that serves Gated DeltaNet, and any n-gram layer in front of that."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.cache.ngram import NGramCache
from vllm_rocm._decode.cache.recurrent import RecurrentCache
from vllm_rocm._decode.layers.hyper import NGramLayer
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.cache.checks import OTHER_TOKENS, require_tensor
from vllm_rocm._transformers.generate.cache.layers import FusedLayer, FusedRecurrentLayer


class RecurrentKind(NamedTuple):
    """In transformers' layer, the n-grams' two states follow that of Gated DeltaNet's convolution."""

    mixer: DeltaNet
    ngrams: NGramLayer | None
    like: Tensor
    sequences: int

    @property
    def classes(self) -> tuple[type, ...]:
        return LinearAttentionLayer, FusedRecurrentLayer

    def new_layer(self) -> Any:
        return LinearAttentionLayer(len(self._conv_layouts()))

    def suits(self, store: RecurrentCache) -> bool:
        conv_state, state = store.states
        conv_states = conv_state, *(store.ngrams.states if store.ngrams else ())
        has_layouts = [(each.shape, each.dtype) for each in conv_states] == self._conv_layouts()
        return has_layouts and (state.shape, state.device) == (self._rule_shape(), self.like.device)

    def check(self, layer: Any, length: int) -> None:
        if isinstance(layer, FusedLayer):
            if layer.store.length != length:
                raise UnsupportedError(OTHER_TOKENS)
            return
        layouts = self._conv_layouts()
        if [layer.has_previous_state.get(index) for index in range(len(layouts))] != [bool(length)] * len(layouts):
            raise UnsupportedError(OTHER_TOKENS)
        if length:
            for (shape, dtype), held in zip(layouts, layer.conv_states.values(), strict=False):
                require_tensor(held, (*shape[:-1], held.shape[-1]), dtype, self.like)
            require_tensor(layer.recurrent_states[0], self._rule_shape(), layer.recurrent_states[0].dtype, self.like)

    def adopt(self, layer: Any, length: int, unset: list[Tensor]) -> None:
        """The states that must start as zeros are added to `unset`."""
        if isinstance(layer, FusedLayer):
            layer.store.recurrence = self.mixer.recurrence
            return
        conv_states = [self.like.new_empty(shape, dtype=dtype) for shape, dtype in self._conv_layouts()]
        state = self.like.new_empty(self._rule_shape(), dtype=torch.float32)
        store = RecurrentCache(self.mixer.recurrence, self.mixer.widths, (conv_states[0], state), length)
        if self.ngrams is not None:
            store.ngrams = NGramCache(conv_states[1:], self.ngrams.table.end_token, length)
            store.ngrams.context.fill_(store.ngrams.end_token)
        if length:
            state.copy_(layer.recurrent_states[0])
            for own, inputs in zip(conv_states, layer.conv_states.values(), strict=False):
                # While it records its past, transformers keeps more inputs of a convolution, or fewer.
                own.copy_(torch.nn.functional.pad(inputs, (own.shape[-1] - inputs.shape[-1], 0)))
        else:
            unset += *conv_states[:2], state
        for index, own in enumerate(conv_states):
            layer.conv_states[index] = own
            layer.conv_kernel_size[index] = own.shape[-1]
            layer.is_conv_states_initialized[index] = layer.has_previous_state[index] = True
        layer.recurrent_states[0] = state
        layer.is_recurrent_states_initialized[0] = True
        layer.dtype, layer.device = self.like.dtype, self.like.device
        if layer.record_past:
            layer.recurrent_states_history[0] = []
        FusedRecurrentLayer.take_over(layer, store)

    def _conv_layouts(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        layouts = [(self.mixer.state_shapes(self.sequences)[0], self.like.dtype)]
        if self.ngrams is not None:
            layouts.append((self.ngrams.block.state_shape(self.sequences), self.like.dtype))
            layouts.append(((self.sequences, self.ngrams.table.context), torch.int64))
        return layouts

    def _rule_shape(self) -> tuple[int, ...]:
        return self.mixer.state_shapes(self.sequences)[1]
