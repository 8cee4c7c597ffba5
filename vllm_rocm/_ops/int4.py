"""Products with int4 weights."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.definition import Arguments, Decision, LayerCall, TunableOp, register, to_torch
from vllm_rocm._ops.eligibility import autocast_target
from vllm_rocm._ops.gemm import GemmDecision, product_fake, weight_first_fake
from vllm_rocm._ops.layers import Layer, LinearLayer, random
from vllm_rocm._ops.layout import MAX_ALIGNMENT, as_gemm_input
from vllm_rocm._ops.raw import PRIVATE, RawOp
from vllm_rocm._runtime import tuning
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._runtime.trace import Route
from vllm_rocm._weights.int4 import Int4Tensors, Int4Weight
from vllm_rocm._weights.nibbles import slab_rows, slabs

SLAB_ELEMENTS = 1 << 24  # 32 MiB of 16-bit values.

_FUSED = Route("wvSplitK_int4_g", "few tokens, so the weight is decoded in registers")
_IN_SLABS = Decision(Route("int4_dequantize", "many tokens, so slabs of the weight are dequantized for the BLAS"))
_int4_gemm = PRIVATE.int4_gemm.default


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
    return int4_product(x, weight._tensors(), bias)


def int4_product(x: Tensor, weight: Int4Tensors, bias: Tensor | None) -> Tensor:
    """`int4_linear`, for a caller that holds the tensors itself."""
    if not x.is_floating_point() or x.shape[-1:] != (weight.k,):
        raise ValueError(
            f"int4_linear: x is {dtype_name(x.dtype)} {list(x.shape)}; expected rows of k = {weight.k} floats"
        )
    if x.device != weight.packed.device:
        raise ValueError(f"int4_linear: x is on device {x.device}, and the weight on {weight.packed.device}")
    if torch._C._is_any_autocast_enabled() and (dtype := autocast_target(x)):
        x = x.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    return INT4_LINEAR(x, *weight, bias)


def tuning_key(dtype: torch.dtype, n: int, m: int, k: int, group_size: int) -> str:
    return f"{tuning.call_key(dtype, n, m, k)} int4 group={group_size}"


def _untuned(
    arch: _plan.Arch, dtype: torch.dtype, n: int, m: int, k: int, groups: int, scale_dtype: torch.dtype, offset: int
) -> Decision:
    """The packed weight is contiguous, and starts `offset` bytes past a 16-byte boundary."""
    alignment = math.gcd(MAX_ALIGNMENT, offset, k // 2 if m > 1 else 0)
    fused = _plan.GemmProblem("int4_gemm", dtype, n, m, k, alignment, k // groups, scale_dtype)
    if not _plan.gemm_unsupported(arch, fused):
        return GemmDecision.of(_FUSED, fused)
    dequantize = _plan.GemmProblem("int4_dequantize", dtype, n, m, k, alignment, k // groups, scale_dtype)
    if not _plan.gemm_unsupported(arch, dequantize):
        return _IN_SLABS
    # With one token, the reason is the one that holds for any number.
    one_token = _plan.GemmProblem("int4_gemm", dtype, 1, m, k, alignment, k // groups, scale_dtype)
    return to_torch(str(_plan.gemm_unsupported(arch, one_token)))


@tuning.cached_until_changed
def _decide(
    card: Card, x_shape: torch.Size, dtype: torch.dtype, scale_shape: torch.Size, scale_dtype: torch.dtype, offset: int
) -> Decision:
    n = math.prod(x_shape[:-1])
    k = x_shape[-1]
    m, groups = scale_shape
    decision = _untuned(card.arch, dtype, n, m, k, groups, scale_dtype, offset)
    if n == 0 or not isinstance(decision, GemmDecision):
        return decision
    return decision.tuned(card, tuning_key(dtype, n, m, k, k // groups), torch_can_win=False)


def _is_per_column(bias: Tensor, x: Tensor, m: int) -> bool:
    width = bias.shape[-1] if bias.dim() else 1
    return bias.dtype == x.dtype and bias.dim() <= x.dim() and bias.numel() == width and width in (1, m)


def _slab_elements(x: Tensor, scales: Tensor) -> int:
    """With two dtypes, a slab's copies take four times its own bytes."""
    return SLAB_ELEMENTS if x.dtype == scales.dtype else SLAB_ELEMENTS // 4


def _product_in_slabs(x: Tensor, weight: Int4Tensors, bias: Tensor | None) -> Tensor:
    """The BLAS sees exactly the values of `dequantize`, even where x's dtype can't hold them."""
    m = len(weight.packed)
    k = weight.k
    tokens = x.reshape(-1, k)
    mixed = x.dtype != weight.scales.dtype
    if mixed and x.dtype == torch.bfloat16:
        # An fp16 weight is the sum of two bf16 ones, which both meet x.
        tokens = tokens.repeat(1, 2)
    elif mixed:
        # A bf16 weight may be outside fp16's range.
        tokens = tokens.float()
        bias = None if bias is None else bias.float()
    y = tokens.new_empty(len(tokens), m)
    all_slabs = list(slabs(m, k, _slab_elements(x, weight.scales)))
    workspace = weight.scales.new_empty(all_slabs[0].stop, k)
    for slab in all_slabs:
        dense = workspace[: slab.stop - slab.start]
        PRIVATE.int4_dequantize(dense, *weight.rows(slab)[:3], weight.group_size)
        operand = dense.to(tokens.dtype)
        if tokens.shape[1] != k:
            operand = torch.cat([operand, (dense - operand).to(tokens.dtype)], 1)
        if bias is None:
            torch.mm(tokens, operand.T, out=y[:, slab])
        else:
            torch.addmm(bias[slab], tokens, operand.T, out=y[:, slab])
    return y.view(*x.shape[:-1], m).to(x.dtype)


class Int4Linear(TunableOp):
    name = "int4_linear"
    family = "int4"
    weights = ("packed", "scales", "zeros")
    raw_ops = (
        RawOp("wvSplitK_int4_g", weight_first_fake, vllm_registers_fake=True),
        RawOp("int4_dequantize"),
        RawOp("int4_gemm", product_fake, is_public=False),
    )

    def reference(
        self, x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        # In fp32, so that the result is rounded once here too, and no weight has to fit x's dtype.
        weight = Int4Tensors(packed, scales, zeros, None)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if order is not None:
            wide = wide.index_select(-1, order)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            all_slabs = slabs(len(packed), weight.k, SLAB_ELEMENTS // 2)
            y = torch.cat([F.linear(wide, weight.rows(slab).dequantize(wide.dtype)) for slab in all_slabs], -1)
        return (y if bias is None else y + bias.expand_as(y)).to(x.dtype)

    def fake(self, x: Tensor, packed: Tensor, *_: Tensor | None) -> Tensor:
        return product_fake(x, packed)

    def route(
        self,
        card: Card,
        x: Tensor,
        packed: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        order: Tensor | None,
        bias: Tensor | None,
    ) -> Decision:
        if bias is not None and not _is_per_column(bias, x, len(packed)):
            return to_torch("the bias is not one value a column in x's dtype")
        return _decide(card, x.shape, x.dtype, scales.shape, scales.dtype, packed.data_ptr() % MAX_ALIGNMENT)

    def launch(
        self,
        decision: Decision,
        x: Tensor,
        packed: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        order: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        if order is not None:
            x = x.index_select(-1, order)
        m, groups = scales.shape
        if bias is not None and bias.shape != (m,):
            bias = bias.reshape(-1).expand(m)
        if not isinstance(decision, GemmDecision):
            return _product_in_slabs(x, Int4Tensors(packed, scales, zeros, None), bias)
        return _int4_gemm(as_gemm_input(x), packed, scales, zeros, bias, x.shape[-1] // groups, *decision.selector)

    def planned_launches(
        self, card: Card, decision: Decision, x: Tensor, packed: Tensor, scales: Tensor, *_: Tensor | None
    ) -> list[_plan.PlannedLaunch]:
        if isinstance(decision, GemmDecision):
            return decision.launches(card)
        m, groups = scales.shape
        k = x.shape[-1]
        full = min(m, slab_rows(k, _slab_elements(x, scales)))
        problems = (
            _plan.GemmProblem("int4_dequantize", scales.dtype, 1, rows, k, group_size=k // groups)
            for rows in (full, m % full)
            if rows
        )
        return [_plan.gemm_plans(card.arch, problem)[0].launches[0] for problem in problems]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for group_size in (32, 128):
            weight = Int4Weight.from_float(random(72, 1024, dtype=dtype), group_size)._tensors()
            for n in (1, 4, 16, 32, 40):
                yield random(n, 1024, dtype=dtype), *weight, random(72, dtype=dtype) if n == 4 else None

    def layer_call(self, layer: Layer, tokens: int, dtype: torch.dtype, device: str) -> LayerCall | None:
        if not isinstance(layer, LinearLayer) or not layer.int4_group:
            return None
        groups = layer.k // layer.int4_group
        x = random(tokens, layer.k, dtype=dtype, device=device)
        packed = _random_words(layer.m, layer.k // 8, device)
        scales = random(layer.m, groups, dtype=dtype, device=device)
        zeros = _random_words(-(-layer.m // 8), groups, device)
        bias = random(layer.m, dtype=dtype, device=device) if layer.bias else None
        return LayerCall(layer.name, (x, packed, scales, zeros, None, bias))

    def tuning_key(self, x: Tensor, packed: Tensor, scales: Tensor, *_: Tensor | None) -> str:
        n, k = x.shape
        return tuning_key(x.dtype, n, len(packed), k, k // scales.shape[1])

    def candidates(
        self, card: Card, x: Tensor, packed: Tensor, scales: Tensor, *_: Tensor | None
    ) -> dict[str, Decision]:
        n, k = x.shape
        m, groups = scales.shape
        default = _untuned(card.arch, x.dtype, n, m, k, groups, scales.dtype, packed.data_ptr() % MAX_ALIGNMENT)
        return default.candidates(card) if isinstance(default, GemmDecision) else {}


def _random_words(rows: int, columns: int, device: str) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.int32, device=device).random_(-(2**31), 2**31)


INT4_LINEAR = register(Int4Linear())
