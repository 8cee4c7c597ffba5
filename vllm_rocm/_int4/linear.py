"""`int4_linear`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan, _tuning
from vllm_rocm._cards import Card
from vllm_rocm._eligibility import HALVES, autocast_target, card_for, compiles_as_op, dtype_name
from vllm_rocm._int4.nibbles import slabs
from vllm_rocm._int4.parts import Parts
from vllm_rocm._int4.weight import Int4Weight
from vllm_rocm._layout import aligned_copy, has_even_rows
from vllm_rocm._ops import PRIVATE
from vllm_rocm._tracing import TORCH, Route, record

MAX_TOKENS = 32
SLAB_ELEMENTS = 1 << 24  # 32 MiB of 16-bit values.

_FUSED = Route("wvSplitK_int4_g", f"n <= {MAX_TOKENS}")
SLABS = Route("int4_dequantize", f"n is above {MAX_TOKENS}, so slabs of the weight are dequantized for the BLAS")
_int4 = PRIVATE.int4.default


def int4_linear(x: Tensor, weight: Int4Weight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.dequantize().T + bias`, in x's dtype, or autocast's."""
    if not isinstance(weight, Int4Weight):
        raise TypeError(f"int4_linear: weight is a {type(weight).__name__}; it takes an Int4Weight")
    return product(x, weight._parts(), bias)


def product(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
    if not x.is_floating_point() or x.shape[-1:] != (parts.k,):
        raise ValueError(
            f"int4_linear: x is {dtype_name(x.dtype)} {list(x.shape)}; it takes rows of k = {parts.k} floats"
        )
    if x.device != parts.packed.device:
        raise ValueError(f"int4_linear: x is on device {x.device}, and the weight on {parts.packed.device}")
    if torch._C._is_any_autocast_enabled() and (dtype := autocast_target(x)):
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if not torch.compiler.is_compiling():
        return _eager(x, *parts, bias)
    if compiles_as_op(x, bias):
        return torch.ops.vllm_rocm.int4_linear(x, *parts, bias)
    return F.linear(x, parts.dequantize(x.dtype), bias)


def _eager(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None, bias: Tensor | None
) -> Tensor:
    parts = Parts(packed, scales, zeros, None)
    m, k = len(packed), parts.k
    if order is not None:
        x = x.index_select(-1, order)
    card = card_for(x, bias)
    if not isinstance(card, str) and (x.dtype not in HALVES or scales.dtype not in HALVES):
        card = "the kernels take float16 or bfloat16 activations and scales"
    fused_bias = bias if bias is None or (bias.shape == (m,) and bias.dtype == x.dtype) else _per_column(bias, x, m)
    if not isinstance(card, str) and bias is not None and fused_bias is None:
        card = "the bias is not one value a column in x's dtype"
    if isinstance(card, str):
        record(Route(TORCH, card))
        return _in_torch(x, parts, bias)

    if x.numel() > MAX_TOKENS * k:
        record(SLABS)
        y = _in_slabs(x, parts, fused_bias)
    else:
        route, plan = tuned(card, x.dtype, x.numel() // k, m, k, parts.group_size, packed.data_ptr() % 16 == 0)
        record(route)
        if not (x.is_contiguous() or has_even_rows(x.shape, x.stride(), 8)) or x.data_ptr() & 15:
            x = aligned_copy(x)
        y = _int4(x, packed, scales, zeros, fused_bias, parts.group_size, plan.choice if plan else -1)
    return y


@_tuning.remembered
def tuned(
    card: Card, dtype: torch.dtype, n: int, m: int, k: int, group: int, aligned: bool
) -> tuple[Route, _plan.Plan | None]:
    """What the tuning table makes of a call of up to MAX_TOKENS."""
    name = _tuning.lookup(card, key := _tuning.call_key(dtype_name(dtype), n, m, k, group)) if n and aligned else None
    if name and (plan := _tuning.plan_named(name, key, fused_plans(card.arch, dtype, n, m, k, group))):
        return Route(_FUSED.op, f"{_FUSED.reason}; tuned to {name}"), plan
    return _FUSED, None


def fused_plans(arch: _plan.Arch, dtype: torch.dtype, n: int, m: int, k: int, group: int) -> list[_plan.Plan]:
    """For a weight whose rows are not padded."""
    return _plan.int4_plans(arch, dtype_name(dtype), n, m, k, group, math.gcd(k // 2, 16))


def _per_column(bias: Tensor, x: Tensor, m: int) -> Tensor | None:
    is_row = bias.dim() <= x.dim() and bias.numel() in (1, m) and bias.numel() == (bias.shape[-1] if bias.dim() else 1)
    return bias.reshape(-1).expand(m) if is_row and bias.dtype == x.dtype else None


def _in_torch(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
    """In fp32, so that the result is rounded once here too."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        pieces = slabs(len(parts.packed), parts.k, SLAB_ELEMENTS // 2)
        y = torch.cat([F.linear(wide, parts.rows(slab).dequantize(wide.dtype)) for slab in pieces], -1)
    return (y if bias is None else y + bias.expand_as(y)).to(x.dtype)


def _in_slabs(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
    """The BLAS sees exactly the values of `dequantize`, even where x's dtype can't hold them."""
    m, k = len(parts.packed), parts.k
    tokens, mixed = x.reshape(-1, k), x.dtype != parts.scales.dtype
    if mixed and x.dtype == torch.bfloat16:  # An fp16 weight is the sum of two bf16 ones, which both meet x.
        tokens = tokens.repeat(1, 2)
    elif mixed:  # A bf16 weight may be outside fp16's range.
        tokens, bias = tokens.float(), None if bias is None else bias.float()
    y = tokens.new_empty(len(tokens), m)
    pieces = list(slabs(m, k, SLAB_ELEMENTS // 4 if mixed else SLAB_ELEMENTS))
    workspace = parts.scales.new_empty(pieces[0].stop, k)
    for slab in pieces:
        dense = workspace[: slab.stop - slab.start]
        PRIVATE.int4_dequantize(dense, *parts.rows(slab)[:3], parts.group_size)
        operand = dense.to(tokens.dtype)
        if tokens.shape[1] != k:
            operand = torch.cat([operand, (dense - operand).to(tokens.dtype)], 1)
        if bias is None:
            torch.mm(tokens, operand.T, out=y[:, slab])
        else:
            torch.addmm(bias[slab], tokens, operand.T, out=y[:, slab])
    return y.view(*x.shape[:-1], m).to(x.dtype)


_op = torch.library.custom_op("vllm_rocm::int4_linear", _eager, mutates_args=())


@_op.register_fake
def _(x: Tensor, packed: Tensor, *_: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], packed.shape[0]))
