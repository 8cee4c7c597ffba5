"""A model's linear layers and norms, as the fused decoder takes them."""

from typing import Any

import torch
from torch import Tensor

from vllm_rocm._decode.blocks.projection import Norm, Projection
from vllm_rocm._ops.gemm.fused_linear import Linear
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.layers.linears import why_linear_stays
from vllm_rocm._transformers.layers.norms import OffsetNorm, PlainNorm, epsilon_of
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


def projection_of(module: Any) -> Projection:
    return Projection.of([linear_of(module)])


def detached(weight: PackedWeight) -> PackedWeight:
    return weight._replace(data=weight.data.detach())


def norm_of(module: Any, width: int, formulas: Any = PlainNorm | OffsetNorm) -> Norm:
    if not isinstance(module, formulas) or module.is_replaced() or (weight := module._parameters.get("weight")) is None:
        raise UnsupportedError(f"{type(module).__name__} is not a norm whose formula our ops compute")
    if weight.shape != (width,) or not weight.is_contiguous():
        raise UnsupportedError(f"a {type(module).__name__}'s weight is not as wide as its input, or has gaps")
    return Norm(weight.detach(), epsilon_of(module), float(isinstance(module, OffsetNorm)))


def weightless_eps(module: Any) -> float:
    """That of a norm without a weight."""
    if not isinstance(module, PlainNorm) or module.is_replaced() or getattr(module, "weight", None) is not None:
        raise UnsupportedError(f"{type(module).__name__} is not a norm without a weight")
    return epsilon_of(module)


def vector_of(tensor: Tensor, length: int) -> Tensor:
    """For a layer's own scales."""
    if tensor.shape != (length,) or not tensor.is_contiguous() or tensor.dtype not in (*HALVES, torch.float32):
        raise UnsupportedError(f"a layer's scales are not {length} adjacent floats")
    return tensor.detach()


def pre_norms(layer: Any, config: Any) -> tuple[Norm, Norm]:
    """Those in front of the mixer and of the MLP, under the names that Llama gives them."""
    width = config.hidden_size
    return norm_of(layer.input_layernorm, width), norm_of(layer.post_attention_layernorm, width)
