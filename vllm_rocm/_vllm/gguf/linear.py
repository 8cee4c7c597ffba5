"""Linear layers, embeddings and heads. The parts of a merged layer may differ in type."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_rocm._ops.gemm.gather import gather_rows
from vllm_rocm._ops.gemm.quantized import quantized_linear
from vllm_rocm._vllm.gguf.blocks import FileBlocks, columns_of, in_whole_blocks, type_name
from vllm_rocm._vllm.tiles import TilesInLayer
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES


class VllmRocmGgufLinearMethod(LinearMethodBase):
    """A row's size is known only once it is read, so the blocks wait in this object and the parameters start empty."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.types: dict[Hashable, str] = {}  # By vLLM's id of the part.
        self.loaded: dict[int, FileBlocks] = {}  # By the part's first row in the layer.
        self.parts: list[TilesInLayer] = []
        self.padding = 0, 0  # The zeros that go before and after a token, where a rank's share cuts a block.

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], input_size: int,
        output_size: int, params_dtype: torch.dtype, **extra_weight_attrs: Any,
    ) -> None:  # fmt: skip
        self.m = sum(output_partition_sizes)
        self.whole_k = input_size
        self.dtype = params_dtype
        start = 0 if input_size_per_partition == input_size else layer.tp_rank * input_size_per_partition
        self.share = range(start, start + input_size_per_partition)
        load_blocks = functools.partial(self._load_blocks, extra_weight_attrs["weight_loader"])
        for name, loader in (("qweight", load_blocks), ("qweight_type", self._load_type)):
            parameter = nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": loader})
            layer.register_parameter(name, parameter)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        loaded = [self.loaded.pop(row) for row in sorted(self.loaded)]
        if (rows := sum(len(part.data) for part in loaded)) != self.m:
            raise ValueError(f"the GGUF file has {rows} of the {self.m} rows of {self.name}")
        self.parts = []
        for type, run in itertools.groupby(loaded, lambda part: part.type):
            weight = FileBlocks(type, torch.cat([part.data for part in run])).packed(self.name)
            name = f"qweight_{len(self.parts)}" if self.parts else "qweight"
            self.parts.append(TilesInLayer.put(layer, weight, name))

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if any(self.padding):
            x = F.pad(x, self.padding)
        if len(self.parts) == 1:
            return quantized_linear(x, self.parts[0].of(layer), bias)
        biases = [None] * len(self.parts) if bias is None else bias.split([part.m for part in self.parts])
        products = [quantized_linear(x, part.of(layer), own) for part, own in zip(self.parts, biases, strict=True)]
        return torch.cat(products, -1)

    def places_of(self, numbers: Tensor) -> slice:
        """The rows of the layer that a part fills."""
        filled = numbers.nonzero()
        return slice(int(filled[0]), int(filled[-1]) + 1)

    def _load_type(self, param: Tensor, loaded_weight: Tensor, loaded_shard_id: Hashable = None) -> None:
        self.types[loaded_shard_id] = type_name(self.name, loaded_weight)

    def _load_blocks(
        self, load: Callable[..., None], param: Tensor, loaded_weight: Tensor, loaded_shard_id: Hashable = None
    ) -> None:
        type = self.types[loaded_shard_id]
        columns = in_whole_blocks(self.share, GGUF_TYPES[type].block_columns)
        self.padding = self.share.start - columns.start, columns.stop - self.share.stop
        data = columns_of(self.name, FileBlocks(type, loaded_weight), self.whole_k, columns)
        numbers = self._row_numbers(load, len(data), loaded_shard_id)
        places = self.places_of(numbers)
        own = data[numbers[places] - 1].masked_fill_(numbers[places, None].to(data.device) == 0, 0)
        self.loaded[places.start] = FileBlocks(type, own.to(param.device))

    def _row_numbers(self, load: Callable[..., None], rows: int, shard_id: Hashable) -> Tensor:
        """For each row of the layer, the tensor's row that it gets, counted from 1. It is 0 where there is none.

        vLLM's loader knows how each kind of layer is shared out, so it is given these numbers as if they were a bias.
        """
        numbers = nn.Parameter(torch.zeros(self.m, dtype=torch.long, device="cpu"), requires_grad=False)
        set_weight_attrs(numbers, {"output_dim": 0})
        load(numbers, torch.arange(1, rows + 1, device="cpu"), *[shard_id] * (shard_id is not None))
        return numbers.data


class VllmRocmGgufEmbeddingMethod(VllmRocmGgufLinearMethod):
    def places_of(self, numbers: Tensor) -> slice:
        """vLLM pads the vocabulary, and a block of zero bytes stands for zeros in every type."""
        return slice(0, self.m)

    def embedding(self, layer: nn.Module, x: Tensor) -> Tensor:
        return gather_rows(x, self.parts[0].of(layer), self.dtype)

    def tie_weights(self, layer: Any, embed_tokens: nn.Module) -> nn.Module:
        """The embedding becomes the head too, and some models ask their head for its bias."""
        embed_tokens.register_parameter("bias", layer.bias)
        return embed_tokens
