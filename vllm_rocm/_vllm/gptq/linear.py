"""A linear layer. vLLM's loaders share its tensors out, and the code that reads GPTQ for transformers converts them."""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_rocm._ops.gemm.quantized import quantized_linear
from vllm_rocm._vllm import self_check
from vllm_rocm._vllm.gptq.tensors import NAMES, GptqFormat
from vllm_rocm._vllm.linear import integer_tensors
from vllm_rocm._vllm.tiles import TilesInLayer

_PACKED_DIMS = {"qweight": 0, "qzeros": 1}


class VllmRocmGptqLinearMethod(LinearMethodBase):
    is_active: ClassVar[bool] = False  # The config is chosen before any process may look at the cards.

    def __init__(self, format: GptqFormat) -> None:
        self.format = format
        self.layout = format.layout()

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], input_size: int,
        output_size: int, params_dtype: torch.dtype, **extra_weight_attrs: Any,
    ) -> None:  # fmt: skip
        self.m = sum(output_partition_sizes)
        self.k = input_size_per_partition
        self.whole_k = input_size
        seams = output_partition_sizes if output_partition_sizes != [output_size] else []
        if reason := self._why_not(params_dtype, seams):
            self.format.refuse(reason)
        factor = Fraction(32, self.format.bits)
        for name, blank in self.format.blanks(self.m, self.k, params_dtype).items():
            attributes = {"input_dim": 0, "output_dim": 1, "packed_dim": _PACKED_DIMS.get(name)}
            loader = functools.partial(self._load, extra_weight_attrs["weight_loader"], name)
            parameter = nn.Parameter(blank, requires_grad=False)
            # vLLM's linear layers and its heads have different names for the factor.
            set_weight_attrs(parameter, attributes | {"packed_factor": factor, "pack_factor": factor})
            set_weight_attrs(parameter, {"weight_loader": loader})
            layer.register_parameter(name, parameter)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        weight = self.layout.convert(self.m, self.k, **{name: getattr(layer, name).data for name in NAMES})
        self.tiles = TilesInLayer.put(layer, weight._packed(), *NAMES)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return quantized_linear(x, self.tiles.of(layer), bias)

    def _why_not(self, dtype: torch.dtype, seams: list[int]) -> str | None:
        if not self.is_active:
            return "the feature `integers` is not active, and the log says why"
        return (
            integer_tensors.why_unsupported(self.format.bits, self.k, self.format.held_group_size(self.k))
            or self.format.why_not_in_words(*seams, *[self.k] * (self.k != self.whole_k))
            or self_check.why_not("integers", dtype, self.format.checkpoint)
        )

    def _load(
        self, load: Callable[..., Any], name: str, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        return load(param, self.format.in_held_groups(name, loaded_weight, self.k, self.whole_k), *args, **kwargs)
