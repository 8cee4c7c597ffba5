"""`accelerate`: puts a model's layers on our kernels."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from vllm_rocm._layout import aligned_copy
from vllm_rocm._linear import linear

Model = TypeVar("Model", bound=nn.Module)


class AcceleratedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def accelerate(model: Model) -> Model:
    """Changes `model` in place and returns it. Parameters, ties, hooks and `state_dict` keys stay as they are."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if type(module) is nn.Linear:  # A subclass may compute something else.
            module.__class__ = AcceleratedLinear
            _align(module.weight)
    return model


def _align(weight: Tensor) -> None:
    """A weight mapped from a safetensors file may start anywhere. Moving it once spares a fallback on every call."""
    if type(weight) is nn.Parameter and weight.layout is torch.strided and not weight.is_meta and weight.data_ptr() & 15:
        weight.data = aligned_copy(weight.data)
