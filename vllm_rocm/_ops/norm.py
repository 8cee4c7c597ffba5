"""The RMS norms."""

import functools
import math
from collections.abc import Iterator
from typing import Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, LayerCall, Op, register, to_torch
from vllm_rocm._ops.core.layers import Layer, NormLayer
from vllm_rocm._ops.core.layout import MAX_ALIGNMENT, aligned_copy, row_alignment
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import HALVES, dtype_name, random
from vllm_rocm._runtime.trace import Route

ADD_RESIDUAL = 2  # In place of an activation. It serves a layer that adds its residual after a norm.

_ACTIVATIONS = {"silu": 0, "swish": 0, "sigmoid": 1}
_SAMPLE_SHAPES = ((70, 128), (3, 4096), (7, 769), (2, 20000))
_norm = PRIVATE.norm.default
_add_norm = PRIVATE.add_norm.default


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
    """Computes `x * rstd * (weight + weight_offset)`, where rstd is `1 / sqrt(mean(x**2) + eps)` over each row.

    Args:
        x: `[..., width]` floats.
        weight: `[width]`, or any shape that ends in it and broadcasts to x. Without one, the factor is 1.
        eps: A finite number that is not negative.
        weight_offset: Added to the weight in fp32. Gemma's is 1.
        return_rstd: Whether to return each row's rstd too.

    Returns:
        A tensor like x, rounded once. With `return_rstd`, also fp32 `[...]`.

    Raises:
        ValueError: if x is not rows of floats, `eps` is out of range, or the weight's shape or device does not fit.
    """
    _check("rms_norm", x, weight, eps)
    y, rstd = NORM(x, None, weight, eps, weight_offset, 0, return_rstd)
    return (y, rstd) if return_rstd else y


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    """Computes `rms_norm(x, weight, eps) * activation(gate)`, rounded once.

    Args:
        x: `[..., width]` floats.
        gate: A tensor that broadcasts to x.
        weight: As for `rms_norm`.
        eps: As for `rms_norm`.
        activation: "silu" or "sigmoid".

    Returns:
        A tensor like x.

    Raises:
        ValueError: as `rms_norm` does, and for an unknown activation or a gate whose shape or device does not fit.
    """
    _check("gated_rms_norm", x, weight, eps)
    _check_broadcasts("gated_rms_norm", "gate", gate, x)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"gated_rms_norm: activation is {activation!r}; expected 'silu' or 'sigmoid'")
    return NORM(x, gate, weight, eps, 0.0, _ACTIVATIONS[activation], False)[0]


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """In place, stores the rounded `x + residual` in `residual`, and the `rms_norm` of that in `x`.

    Args:
        x: `[..., width]` floats.
        residual: Floats with x's shape and device, in memory of their own.
        weight: As for `rms_norm`.
        eps: As for `rms_norm`.
        weight_offset: As for `rms_norm`.

    Returns:
        `x` and `residual` themselves.

    Raises:
        ValueError: as `rms_norm` does, and for a residual that does not match x.
        RuntimeError: if the two overlap, or either can't be written. Both are then unchanged.
    """
    _check("fused_add_rms_norm", x, weight, eps)
    if residual.shape != x.shape or residual.device != x.device or not residual.is_floating_point():
        raise ValueError(
            f"fused_add_rms_norm: residual is {_described(residual)}; expected floats with the shape and device of x, "
            f"which is {_described(x)}"
        )
    ADD_NORM(x, residual, weight, eps, weight_offset)
    return x, residual


def _described(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)} on {tensor.device}"


def _check(name: str, x: Tensor, weight: Tensor | None, eps: float) -> None:
    if eps is None or not 0 <= eps < math.inf:
        raise ValueError(f"{name}: eps is {eps}; expected a finite number that is not negative")
    if not x.is_floating_point() or x.dim() == 0:
        raise ValueError(f"{name}: x is {_described(x)}; expected rows of floats")
    if weight is not None:
        if weight.shape[-1:] != x.shape[-1:]:
            raise ValueError(f"{name}: weight has shape {list(weight.shape)}; expected [{x.shape[-1]}]")
        _check_broadcasts(name, "weight", weight, x)


def _check_broadcasts(name: str, argument: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name}: {argument} is on device {tensor.device}; expected that of x, {x.device}")
    shape = tensor.shape
    goal = x.shape[x.dim() - tensor.dim() :]
    if shape != goal and (len(shape) != len(goal) or any(a not in (1, b) for a, b in zip(shape, goal, strict=True))):
        raise ValueError(f"{name}: {argument} has shape {list(shape)}, which does not broadcast to {list(x.shape)}")


def _route(op: str, x: Tensor, other: Tensor | None, weight: Tensor | None, eps: float) -> Decision:
    if other is not None and other.dtype != x.dtype:
        return to_torch("the two inputs have different dtypes")
    if weight is not None and weight.dim() != 1:
        return to_torch("the weight is not a vector")
    return _decide(op, x.shape, x.dtype, _kernel_weight_dtype(weight, x), eps)


@functools.lru_cache(maxsize=4096)
def _decide(op: str, shape: torch.Size, dtype: torch.dtype, weight_dtype: torch.dtype, eps: float) -> Decision:
    if shape[-1] == 0:
        return to_torch("the rows are empty")
    problem = _plan.NormProblem(
        _plan.NormMode.PLAIN, dtype, weight_dtype, math.prod(shape[:-1]), shape[-1], epsilon=eps
    )
    reason = _plan.norm_unsupported(problem)
    return to_torch(reason) if reason else Decision(Route(op, "any width"))


def _kernel_weight_dtype(weight: Tensor | None, x: Tensor) -> torch.dtype:
    """A 16-bit weight of another dtype than x's is widened, which loses nothing."""
    if weight is None or weight.dtype == x.dtype:
        return x.dtype
    return torch.float32 if weight.dtype in HALVES else weight.dtype


def _as_weight(weight: Tensor | None, x: Tensor) -> Tensor | None:
    if weight is None:
        return None
    return (weight if weight.dtype == x.dtype else weight.float()).contiguous()


def _needs_no_copy(x: Tensor) -> bool:
    return 2 <= x.dim() <= 4 and (x.stride(-1) == 1 or x.shape[-1] == 1)


def _as_rows(x: Tensor) -> Tensor:
    if not 2 <= x.dim() <= 4:
        x = x.reshape(-1, x.shape[-1])
    return x if _needs_no_copy(x) else x.contiguous()


def _launches(
    card: Card, mode: _plan.NormMode, x: Tensor, other: Tensor | None, weight: Tensor | None
) -> list[_plan.PlannedLaunch]:
    operands = _as_rows(x), None if other is None else _as_rows(other.expand_as(x)), _as_weight(weight, x)
    aligned = all(t is None or row_alignment(t) == MAX_ALIGNMENT for t in operands)
    width = x.shape[-1]
    problem = _plan.NormProblem(mode, x.dtype, _kernel_weight_dtype(weight, x), x.numel() // width, width, aligned)
    return _plan.norm_launches(card.arch, problem)


class RmsNorm(Op):
    """The plain norm, and with a gate the gated one."""

    name = "norm"
    category = "norms"
    raw_ops = (
        RawOp("rms_norm"),
        RawOp("gated_rms_norm"),
        RawOp("norm", lambda x, *_: x.new_empty(x.shape), is_public=False),
    )

    def reference(
        self,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor | None,
        eps: float,
        offset: float,
        activation: int,
        with_rstd: bool,
    ) -> tuple[Tensor, Tensor]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        y = wide * rstd
        if weight is not None:
            y = y * (weight.to(wide.dtype) + offset)
        if gate is not None and activation == ADD_RESIDUAL:
            y = y + gate
        elif gate is not None:
            y = y * (torch.sigmoid if activation else F.silu)(gate.to(wide.dtype))
        return y.to(x.dtype), rstd.squeeze(-1).float() if with_rstd else x.new_empty(0, dtype=torch.float32)

    def fake(self, x: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
        with_rstd = rest[-1]
        return x.new_empty(x.shape), x.new_empty(x.shape[:-1] if with_rstd else (0,), dtype=torch.float32)

    def run_for_compiler(self, *arguments: object) -> tuple[Tensor, Tensor]:
        y, rstd = self(*arguments)
        return y.contiguous(), y.new_empty(0, dtype=torch.float32) if rstd is None else rstd.contiguous()

    def route(
        self, card: Card, x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, *rest: object
    ) -> Decision:
        is_gated = gate is not None and rest[1] != ADD_RESIDUAL
        return _route("gated_rms_norm" if is_gated else "rms_norm", x, gate, weight, eps)

    def launch(
        self,
        decision: Decision,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor | None,
        eps: float,
        offset: float,
        activation: int,
        with_rstd: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """An unwanted rstd is None and not an empty tensor, which spares each call an allocation."""
        rows = _as_rows(x)
        if gate is not None:
            gate = _as_rows(gate if gate.shape == x.shape else gate.expand_as(x))
        rstd = x.new_empty(x.shape[:-1], dtype=torch.float32) if with_rstd else None
        y = _norm(rows, gate, _as_weight(weight, x), rstd, eps, offset, activation)
        return y if rows is x else y.view(x.shape), rstd

    def planned_launches(
        self, card: Card, decision: Decision, x: Tensor, gate: Tensor | None, weight: Tensor | None, *_: object
    ) -> list[_plan.PlannedLaunch]:
        return _launches(card, _plan.NormMode.PLAIN if gate is None else _plan.NormMode.GATED, x, gate, weight)

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for rows, width in _SAMPLE_SHAPES:
            x, gate = (random(rows, width, dtype=dtype) for _ in range(2))
            weight = random(width, dtype=dtype)
            yield x, None, weight, 1e-6, float(rows == 3), 0, rows == 70
            yield x, gate, weight, 1e-6, 0.0, rows % 3, False

    def layer_call(self, layer: Layer, tokens: int, dtype: torch.dtype, device: str) -> LayerCall | None:
        if not isinstance(layer, NormLayer):
            return None
        x = random(tokens, layer.width, dtype=dtype, device=device)
        gate = random(tokens, layer.width, dtype=dtype, device=device) if layer.gated else None
        return LayerCall(layer.name, (x, gate, random(layer.width, dtype=dtype, device=device), 1e-6, 0.0, 0, False))


class AddNorm(Op):
    name = "add_norm"
    function_name = "fused_add_rms_norm"
    category = "norms"
    mutates = ("x", "residual")
    raw_ops = (RawOp("fused_add_rms_norm"), RawOp("add_norm", is_public=False))

    def reference(self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float) -> None:
        summed = (x + residual).to(residual.dtype)
        normed, _ = NORM.reference(summed, None, weight, eps, offset, 0, False)
        _write_both(x, normed, residual, summed)

    def route(self, card: Card, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, _: float) -> Decision:
        return _route("fused_add_rms_norm", x, residual, weight, eps)

    def launch(
        self, decision: Decision, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float
    ) -> None:
        if _needs_no_copy(x) and _needs_no_copy(residual):
            _add_norm(x, residual, _as_weight(weight, x), eps, offset)
            return
        self.require_writable((x, residual))
        normed, summed = (aligned_copy(t).view(-1, x.shape[-1]) for t in (x, residual))
        _add_norm(normed, summed, _as_weight(weight, x), eps, offset)
        _write_both(x, normed.view(x.shape), residual, summed.view(x.shape))

    def planned_launches(
        self, card: Card, decision: Decision, x: Tensor, residual: Tensor, weight: Tensor | None, *_: object
    ) -> list[_plan.PlannedLaunch]:
        return _launches(card, _plan.NormMode.ADD, x, residual, weight)

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for rows, width in _SAMPLE_SHAPES:
            x, residual = (random(rows, width, dtype=dtype) for _ in range(2))
            yield x, residual, random(width, dtype=dtype), 1e-6, float(rows == 3)


def _write_both(x: Tensor, normed: Tensor, residual: Tensor, summed: Tensor) -> None:
    """Writes both or neither. torch may refuse either copy, for reasons that can't all be checked beforehand."""
    before = residual.detach().clone()
    try:
        residual.copy_(summed)
        x.copy_(normed)
    except RuntimeError:
        residual.data.copy_(before)
        raise


NORM = register(RmsNorm())
ADD_NORM = register(AddNorm())
