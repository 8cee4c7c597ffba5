"""Linear layers. Each changes class in place, so hooks, ties and references to it keep working."""

from collections import Counter

import torch
from torch import Tensor, nn

from vllm_rocm._ops.dense import linear
from vllm_rocm._ops.int4 import int4_linear
from vllm_rocm._ops.layout import aligned_copy
from vllm_rocm._weights.int4 import Int4Weight

_GROUP_SIZES = (128, 64, 32)


class AcceleratedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Int4Linear(nn.Module):
    in_features: int
    out_features: int
    weight: Int4Weight
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return int4_linear(input, self.weight, self.bias)


def swap_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:  # A subclass may compute something else.
            module.__class__ = AcceleratedLinear
            align(module.weight)


def quantize_linears(model: nn.Module) -> None:
    """A tied weight stays dense, and so does one whose k no group size divides."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    quantized = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or type(module) not in (nn.Linear, AcceleratedLinear):
            continue
        group = next((size for size in _GROUP_SIZES if module.in_features % size == 0), None)
        if group and _is_plain(module.weight) and module.weight.numel() and owners[id(module.weight)] == 1:
            try:
                quantized[module] = Int4Weight.from_float(module.weight, group)
            except ValueError as error:
                raise ValueError(f"can't quantize {name or 'the layer'}: {error}") from None
    for module, weight in quantized.items():  # Only now, so that a refusal leaves the model as it was.
        install_int4(module, weight)


def install_int4(module: nn.Module, weight: Int4Weight) -> None:
    del module.weight
    module.__class__ = Int4Linear
    module.add_module("weight", weight)


def align(weight: Tensor) -> None:
    """A weight mapped from a safetensors file may start anywhere. Moving it once spares a slow path on every call."""
    if _is_plain(weight) and weight.data_ptr() & 15:
        weight.data = aligned_copy(weight.data)


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.layout is torch.strided and not weight.is_meta
