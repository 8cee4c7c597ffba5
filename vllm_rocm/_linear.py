"""`linear`: F.linear on our kernels. Decoding calls it hundreds of times a token, so decisions are cached by layout."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan, _tuning
from vllm_rocm._cards import Card
from vllm_rocm._eligibility import autocast_target, card_for, compiles_as_op, dtype_name
from vllm_rocm._layout import aligned_copy, has_even_rows
from vllm_rocm._ops import PRIVATE
from vllm_rocm._routing import route
from vllm_rocm._tracing import TORCH, Route, record

_dense = PRIVATE.dense.default
_any_autocast = torch._C._is_any_autocast_enabled
_is_compiling = torch.compiler.is_compiling


class Decision(NamedTuple):
    route: Route
    op_number: int = -1
    choice: int = -1
    copies_x: bool = False


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`, to which it falls back where no kernel fits."""
    if _is_compiling():
        casts = autocast_target(x) or autocast_target(weight) or autocast_target(bias)
        if compiles_as_op(x, weight, bias) and weight.dim() == 2 and not casts:
            return torch.ops.vllm_rocm.linear(x, weight, bias)
        return F.linear(x, weight, bias)
    return _eager(x, weight, bias)


def _eager(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = try_linear(x, weight, bias)
    return F.linear(x, weight, bias) if y is None else y


def try_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The product, or None when the caller should fall back. Either way the trace has the reason."""
    card = card_for(x, weight, bias)
    if isinstance(card, str):
        return _declined(card)
    if _any_autocast() and autocast_target(x):
        return _declined("autocast changes the dtype")
    bias_kind = None if bias is None else (bias.shape, bias.dtype)
    chosen, op_number, choice, copies_x = decide(
        card, x.shape, x.stride(), x.dtype, weight.shape, weight.stride(), weight.dtype, bias_kind
    )
    if op_number >= 0 and weight.data_ptr() & 15:
        return _declined("the weight does not start on a 16-byte boundary")
    record(chosen)
    if op_number < 0:
        return None
    if copies_x or x.data_ptr() & 15:
        x = aligned_copy(x)
    return _dense(x, weight, bias, op_number, choice)


def _declined(reason: str) -> Tensor | None:
    record(Route(TORCH, reason))
    return None


@_tuning.remembered
def decide(
    card: Card,
    x_shape: torch.Size,
    x_strides: tuple[int, ...],
    dtype: torch.dtype,
    w_shape: torch.Size,
    w_strides: tuple[int, ...],
    w_dtype: torch.dtype,
    bias_kind: tuple[torch.Size, torch.dtype] | None,
) -> Decision:
    if len(w_shape) != 2 or not x_shape or x_shape[-1] != w_shape[1] or dtype != w_dtype:
        return Decision(Route(TORCH, "the weight is not a matrix of x's dtype and width"))
    n, (m, k) = math.prod(x_shape[:-1]), w_shape
    if bias_kind not in (None, ((m,), dtype)):
        return Decision(Route(TORCH, "the bias is not a vector of m elements in x's dtype"))
    chosen = route(card.arch, n, m, k, dtype, bias_kind is not None)
    if chosen.op == TORCH:
        return Decision(chosen)
    if not has_even_rows(w_shape, w_strides, 8):
        return Decision(Route(TORCH, "the weight's rows are not adjacent elements at multiples of 16 bytes"))
    chosen, plan = tuned(card, chosen, dtype_name(dtype), n, m, k)
    if chosen.op == TORCH:
        return Decision(chosen)
    return Decision(
        chosen, _plan.dense_op_number(chosen.op), plan.choice if plan else -1, not has_even_rows(x_shape, x_strides, 8)
    )


def tuned(card: Card, chosen: Route, dtype: str, n: int, m: int, k: int) -> tuple[Route, _plan.Plan | None]:
    """What the tuning table makes of a route."""
    name = _tuning.lookup(card, key := _tuning.call_key(dtype, n, m, k))
    if name == TORCH:
        return Route(TORCH, "tuned: torch was faster on this card"), None
    if name and (plan := _tuning.plan_named(name, key, _plan.dense_plans(chosen.op, card.arch, dtype, n, m, k))):
        return Route(chosen.op, f"{chosen.reason}; tuned to {name}"), plan
    return chosen, None


# One opaque op, so that the route follows the n of each call and not the n that was traced.
@torch.library.custom_op("vllm_rocm::linear", mutates_args=())
def _linear_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _eager(x, weight, bias).contiguous()


@_linear_op.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias).contiguous()
