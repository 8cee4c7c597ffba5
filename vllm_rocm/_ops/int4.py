"""Products with int4 weights, whose columns may be in another order."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.definition import Arguments, Decision, LayerCall, register
from vllm_rocm._ops.formats import random_weight
from vllm_rocm._ops.gemm import weight_first_fake
from vllm_rocm._ops.layers import Layer, LinearLayer, random
from vllm_rocm._ops.quantized import QUANTIZED_LINEAR, QuantizedProduct, checked_input, exact_product
from vllm_rocm._ops.raw import RawOp
from vllm_rocm._weights.int4 import Int4Tensors, Int4Weight


def int4_linear(x: Tensor, weight: Int4Weight, bias: Tensor | None = None) -> Tensor:
    """Computes `x @ weight.dequantize().T + bias`, for any number of tokens.

    Args:
        x: `[..., k]` floats on the weight's device. The kernels take float16 and bfloat16.
        weight: An `[m, k]` Int4Weight.
        bias: `[m]`, or anything else that broadcasts to the result.

    Returns:
        `[..., m]`, in x's dtype or autocast's.

    Raises:
        TypeError: if `weight` is not an Int4Weight.
        ValueError: if x is not rows of k floats, or is on another device.
    """
    if not isinstance(weight, Int4Weight):
        raise TypeError(f"int4_linear: weight is a {type(weight).__name__}; expected an Int4Weight")
    return int4_product(x, weight._tensors(), bias, weight._exceeds_fp16)


def int4_product(x: Tensor, weight: Int4Tensors, bias: Tensor | None, exceeds_fp16: bool | None = None) -> Tensor:
    """`int4_linear`, for a caller that holds the tensors itself, and may not have measured their range."""
    x, bias = checked_input("int4_linear", x, weight.k, weight.packed, bias)
    # Exported programs fix the schema of the usual op, which has no place for the range and guesses it from the dtype.
    guess = INT4_LINEAR.may_exceed_fp16(weight.scales, None)
    if x.dtype == torch.float16 and exceeds_fp16 is not None and exceeds_fp16 != guess:
        return QUANTIZED_LINEAR(_in_order(x, weight.order), *weight[:3], exceeds_fp16, bias)
    return INT4_LINEAR(x, *weight, bias)


def unsupported_int4(dtype: torch.dtype, m: int, k: int, group_size: int) -> str | None:
    """Why no kernel takes such a weight, with scales in x's dtype. These limits are the same on every arch."""
    problem = _plan.GemmProblem("int4_gemm", dtype, 1, m, k, group_size=group_size, scale_dtype=dtype)
    return _plan.gemm_unsupported(_plan.archs()[0], problem)


def _in_order(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(-1, order)


class Int4Linear(QuantizedProduct):
    name = "int4_linear"
    family = "int4"
    weights = ("packed", "scales", "zeros")
    raw_ops = (RawOp("wvSplitK_int4_g", weight_first_fake, vllm_registers_fake=True), RawOp("int4_dequantize"))

    def reference(
        self, x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        return exact_product(_in_order(x, order), packed, scales, zeros, bias)

    def may_exceed_fp16(self, scales: Tensor, order: Tensor | None) -> bool:
        return scales.dtype == torch.bfloat16

    def launch(self, decision: Decision, x: Tensor, w: Tensor, scales: Tensor, *rest: Any) -> Tensor:
        _, order, _ = rest
        return super().launch(decision, _in_order(x, order), w, scales, *rest)

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for group_size in (32, 128):
            weight = Int4Weight.from_float(random(72, 1024, dtype=dtype), group_size)._tensors()
            for n in (1, 4, 16, 32, 40, 400):
                yield random(n, 1024, dtype=dtype), *weight, random(72, dtype=dtype) if n == 4 else None

    def layer_call(self, layer: Layer, tokens: int, dtype: torch.dtype, device: str) -> LayerCall | None:
        if not isinstance(layer, LinearLayer) or not layer.int4_group:
            return None
        x = random(tokens, layer.k, dtype=dtype, device=device)
        weight = random_weight(layer.int4_group, layer.m, layer.k, dtype, device)
        bias = random(layer.m, dtype=dtype, device=device) if layer.bias else None
        return LayerCall(layer.name, (x, *weight, None, bias))


INT4_LINEAR = register(Int4Linear())
