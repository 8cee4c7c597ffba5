"""A model's linear layers and norms, as the fused decoder takes them."""

from typing import Any

from torch import nn

from vllm_rocm._decode.projection import Norm
from vllm_rocm._ops.fused_linear import Linear
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.linears import why_linear_stays
from vllm_rocm._transformers.norms import OffsetNorm, PlainNorm, epsilon_of
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.quantized import as_packed


def linear_of(module: Any) -> Linear:
    """Detached tensors keep their memory alive, even if a parameter is given other data while a graph reads them."""
    if reason := why_linear_stays(module):
        raise UnsupportedError(reason)
    if not module.in_features or not module.out_features:
        raise UnsupportedError("a linear layer has no rows or no columns")
    bias = None if module.bias is None else module.bias.detach()
    return Linear(detached(as_packed(module.weight)), bias)


def detached(weight: PackedWeight) -> PackedWeight:
    return weight._replace(codes=weight.codes.detach())


def norm_of(module: nn.Module, width: int, formulas: Any = PlainNorm | OffsetNorm) -> Norm:
    weight = module._parameters.get("weight")
    if not isinstance(module, formulas) or module.is_replaced() or weight is None:
        raise UnsupportedError(f"{type(module).__name__} is not a norm whose formula our ops compute")
    if weight.shape != (width,):
        raise UnsupportedError(f"a {type(module).__name__}'s weight is not as wide as its input")
    return Norm(weight.detach().contiguous(), epsilon_of(module), float(isinstance(module, OffsetNorm)))
