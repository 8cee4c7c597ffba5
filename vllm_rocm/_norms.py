"""The RMS norms."""

import math
from typing import Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import increment_version

from vllm_rocm._eligibility import HALVES, card_for, compiles_as_op, dtype_name
from vllm_rocm._layout import share_elements
from vllm_rocm._ops import PRIVATE
from vllm_rocm._tracing import TORCH, Route, record

_ACTIVATIONS = {"silu": 0, "swish": 0, "sigmoid": 1}
_DTYPES = (*HALVES, torch.float32)
_MAX_WIDTH, _MAX_ROWS = 2**30, 2**31
_PLAIN, _FUSED, _GATED = (Route(op, "any width") for op in ("rms_norm", "fused_add_rms_norm", "gated_rms_norm"))
_norm, _add_norm = PRIVATE.norm.default, PRIVATE.add_norm.default
_is_compiling = torch.compiler.is_compiling


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    weight_offset: float = ...,
    return_rstd: Literal[False] = ...,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *, weight_offset: float = ..., return_rstd: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0, return_rstd: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """`x * rstd * (weight + weight_offset)` over the last dimension, rounded once. Gemma's offset is 1.

    With `return_rstd`, also gives each row's fp32 `rstd`, shaped like `x` without its last dimension.
    """
    _check("rms_norm", x, weight, eps)
    if not _is_compiling():
        y, rstd = _eager(x, None, weight, eps, weight_offset, 0, return_rstd)
    elif compiles_as_op(x, weight):
        y, rstd = torch.ops.vllm_rocm.norm(x, None, weight, eps, weight_offset, 0, return_rstd)
    else:
        y, rstd = _in_torch(x, None, weight, eps, weight_offset, 0)
    return (y, rstd) if return_rstd and rstd is not None else y


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    """`x * rstd * weight * activation(gate)`, rounded once. The activation is "silu" or "sigmoid"."""
    _check("gated_rms_norm", x, weight, eps)
    _check_broadcasts("gated_rms_norm", "gate", gate, x)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"gated_rms_norm: activation is {activation!r}; it takes 'silu' or 'sigmoid'")
    arguments = x, gate, weight, eps, 0.0, _ACTIVATIONS[activation]
    if not _is_compiling():
        return _eager(*arguments, False)[0]
    if compiles_as_op(x, gate, weight):
        return torch.ops.vllm_rocm.norm(*arguments, False)[0]
    return _in_torch(*arguments)[0]


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """In place: `residual` becomes the rounded `x + residual`, and `x` the norm of that. Returns both."""
    _check("fused_add_rms_norm", x, weight, eps)
    if residual.shape != x.shape or residual.device != x.device or not residual.is_floating_point():
        raise ValueError(
            f"fused_add_rms_norm: residual is {_described(residual)}; it takes floats with the shape and device of x, "
            f"which is {_described(x)}"
        )
    if not _is_compiling():
        _add_eager(x, residual, weight, eps, weight_offset)
    elif compiles_as_op(x, residual, weight):
        torch.ops.vllm_rocm.add_norm(x, residual, weight, eps, weight_offset)
    else:
        _add_in_torch(x, residual, weight, eps, weight_offset)
    return x, residual


def _described(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)} on {tensor.device}"


def _check(name: str, x: Tensor, weight: Tensor | None, eps: float) -> None:
    if eps is None or not 0 <= eps < math.inf:
        raise ValueError(f"{name}: eps is {eps}; it takes a finite number that is not negative")
    if not x.is_floating_point() or x.dim() == 0:
        raise ValueError(f"{name}: x is {_described(x)}; it takes rows of floats")
    if weight is not None:
        if weight.shape[-1:] != x.shape[-1:]:
            raise ValueError(f"{name}: weight has shape {list(weight.shape)}; it takes [{x.shape[-1]}]")
        _check_broadcasts(name, "weight", weight, x)


def _check_broadcasts(name: str, argument: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name}: {argument} is on device {tensor.device}; it takes that of x, {x.device}")
    shape, goal = tensor.shape, x.shape[x.dim() - tensor.dim() :]
    if shape != goal and (len(shape) != len(goal) or any(a not in (1, b) for a, b in zip(shape, goal, strict=True))):
        raise ValueError(f"{name}: {argument} has shape {list(shape)}, which does not broadcast to {list(x.shape)}")


def _why_torch(x: Tensor, other: Tensor | None, weight: Tensor | None) -> str | None:
    card = card_for(x, other, weight)
    if isinstance(card, str):
        return card
    if x.dtype not in _DTYPES or (other is not None and other.dtype != x.dtype):
        return "the kernels take float16, bfloat16 or float32, the same in both inputs"
    if weight is not None and (weight.dim() != 1 or weight.dtype not in _DTYPES):
        return "the weight is not a vector of 16- or 32-bit floats"
    if not 0 < x.shape[-1] <= _MAX_WIDTH or x.numel() > _MAX_ROWS * x.shape[-1]:
        return "the rows are empty, too wide or too many"
    return None


def _takes_as_is(x: Tensor) -> bool:
    return 2 <= x.dim() <= 4 and (x.stride(-1) == 1 or x.shape[-1] == 1)


def _as_rows(x: Tensor) -> Tensor:
    if not 2 <= x.dim() <= 4:
        x = x.reshape(-1, x.shape[-1])
    return x if _takes_as_is(x) else x.contiguous()


def _as_weight(weight: Tensor | None, x: Tensor) -> Tensor | None:
    if weight is None:
        return None
    return (weight if weight.dtype == x.dtype else weight.float()).contiguous()


def _eager(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, offset: float, activation: int, with_rstd: bool
) -> tuple[Tensor, Tensor | None]:
    if reason := _why_torch(x, gate, weight):
        record(Route(TORCH, reason))
        return _in_torch(x, gate, weight, eps, offset, activation)
    record(_PLAIN if gate is None else _GATED)
    rows = _as_rows(x)
    if gate is not None:
        gate = _as_rows(gate if gate.shape == x.shape else gate.expand_as(x))
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32) if with_rstd else None
    y = _norm(rows, gate, _as_weight(weight, x), rstd, eps, offset, activation)
    return y if rows is x else y.view(x.shape), rstd


def _add_eager(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float) -> None:
    if reason := _why_torch(x, residual, weight):
        record(Route(TORCH, reason))
        _add_in_torch(x, residual, weight, eps, offset)
        return
    record(_FUSED)
    if _takes_as_is(x) and _takes_as_is(residual):
        _add_norm(x, residual, _as_weight(weight, x), eps, offset)
        increment_version((x, residual))  # So that autograd notices, if it had saved either.
        return
    _check_writable(x, residual)
    normed, summed = (t.clone(memory_format=torch.contiguous_format).view(-1, x.shape[-1]) for t in (x, residual))
    _add_norm(normed, summed, _as_weight(weight, x), eps, offset)
    _write_both(x, normed.view(x.shape), residual, summed.view(x.shape))


def _in_torch(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, offset: float, activation: int
) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    y = wide * rstd
    if weight is not None:
        y = y * (weight.to(wide.dtype) + offset)
    if gate is not None:
        y = y * (torch.sigmoid if activation else F.silu)(gate.to(wide.dtype))
    return y.to(x.dtype), rstd.squeeze(-1).float()


def _add_in_torch(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float) -> None:
    if not _is_compiling():
        _check_writable(x, residual)
    summed = (x + residual).to(residual.dtype)
    normed = _in_torch(summed, None, weight, eps, offset, 0)[0]
    _write_both(x, normed, residual, summed)


def _write_both(x: Tensor, normed: Tensor, residual: Tensor, summed: Tensor) -> None:
    """torch may refuse either copy, for reasons that can't all be asked about beforehand."""
    before = residual.detach().clone()
    try:
        residual.copy_(summed)
        x.copy_(normed)
    except RuntimeError:
        residual.data.copy_(before)
        raise


def _check_writable(x: Tensor, residual: Tensor) -> None:
    """Two copies write the results, and the second must not spoil the first."""
    for name, tensor in (("x", x), ("residual", residual)):
        if tensor.numel() and any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise RuntimeError(f"fused_add_rms_norm: {name} has elements that overlap each other")
    if share_elements(x, residual):
        raise RuntimeError("fused_add_rms_norm: residual overlaps x; it takes memory of its own")


@torch.library.custom_op("vllm_rocm::norm", mutates_args=())
def _norm_op(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, offset: float, activation: int, with_rstd: bool
) -> tuple[Tensor, Tensor]:
    y, rstd = _eager(x, gate, weight, eps, offset, activation, with_rstd)
    return y.contiguous(), rstd.contiguous() if with_rstd and rstd is not None else x.new_empty(0, dtype=torch.float32)


@_norm_op.register_fake
def _(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, offset: float, activation: int, with_rstd: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1] if with_rstd else (0,), dtype=torch.float32)


torch.library.custom_op("vllm_rocm::add_norm", _add_eager, mutates_args=("x", "residual"))
