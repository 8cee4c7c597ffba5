"""A product that also does the work on either side of it, so that a decoder's layer takes few launches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.formats import WeightLayout, random_weight, tensors_of
from vllm_rocm._ops.gemm import GemmDecision
from vllm_rocm._ops.layers import random
from vllm_rocm._ops.layout import MAX_ALIGNMENT, as_gemm_input, row_alignment
from vllm_rocm._ops.norm import NORM
from vllm_rocm._ops.raw import PRIVATE, RawOp
from vllm_rocm._runtime import tuning
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.trace import TORCH, Route

NO_ACTIVATION = 0
SILU = 1
GELU_TANH = 2

MAX_PARTS = 3
_ONE_LAUNCH = Route("fused_linear", "one launch for the product and the work around it")
_NORM_FIRST = Route("fused_linear", "no kernel has the norm in its prologue for this call, so that is a launch too")
_fused_linear = PRIVATE.fused_linear.default


class Part(NamedTuple):
    """One of the weights that meet the same x. With scales, `w` holds the codes of a quantized weight."""

    w: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    bias: Tensor | None = None

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.w.to(dtype)
        return tensors_of(self.w, self.scales, self.zeros).dequantize(dtype)


def flattened(parts: Sequence[Part]) -> tuple[Tensor | None, ...]:
    """The op's last arguments, since a schema has no structures."""
    absent = (None,) * len(Part._fields) * (MAX_PARTS - len(parts))
    return *(tensor for part in parts for tensor in part), *absent


def _parts_of(tensors: Sequence[Any]) -> list[Part]:
    size = len(Part._fields)
    return [Part(*tensors[at : at + size]) for at in range(0, len(tensors), size) if tensors[at] is not None]


def activated(gate_and_up: Tensor, activation: int) -> Tensor:
    if activation == NO_ACTIVATION:
        return gate_and_up
    gate, up = gate_and_up.chunk(2, -1)
    return (F.silu(gate) if activation == SILU else F.gelu(gate, approximate="tanh")) * up


def layout_of(part: Part) -> tuple[Any, ...]:
    """What all the parts of a launch must have in common."""
    has_row_scales = part.scales is not None and len(part.scales) == len(part.w)
    return has_row_scales, *(None if t is None else (t.dtype, t.shape[1:], t.stride(0)) for t in part[:3])


def _empty_result(x: Tensor, norm_weight: Any, eps: Any, offset: Any, activation: int, _: Any, *rest: Any) -> Tensor:
    rows = sum(part.w.shape[0] for part in _parts_of(rest[: MAX_PARTS * len(Part._fields)]))
    return x.new_empty(x.shape[0], rows // 2 if activation else rows)


@dataclass(frozen=True, slots=True)
class FusedDecision(Decision):
    gemm: GemmDecision
    norm_first: bool


class FusedLinear(Op):
    """`residual + activated(rms_norm(x) @ cat(weights).T + cat(biases))`. Only x and one weight are required."""

    name = "fused_linear"
    family = "fused"
    raw_ops = (RawOp("fused_linear", _empty_result, is_public=False),)

    def reference(
        self, x: Tensor, norm_weight: Tensor | None, eps: float, offset: float, activation: int,
        residual: Tensor | None,
        w0: Tensor, scales0: Tensor | None, zeros0: Tensor | None, bias0: Tensor | None,
        w1: Tensor | None, scales1: Tensor | None, zeros1: Tensor | None, bias1: Tensor | None,
        w2: Tensor | None, scales2: Tensor | None, zeros2: Tensor | None, bias2: Tensor | None,
    ) -> Tensor:  # fmt: skip
        if norm_weight is not None:
            x, _ = NORM.reference(x, None, norm_weight, eps, offset, 0, False)
        products = []
        for part in _parts_of((w0, scales0, zeros0, bias0, w1, scales1, zeros1, bias1, w2, scales2, zeros2, bias2)):
            product = F.linear(x.float(), part.dense(torch.float32))
            products.append(product if part.bias is None else product + part.bias)
        y = activated(torch.cat(products, -1), activation)
        return (y if residual is None else y + residual).to(x.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def route(self, card: Card, x: Tensor, norm_weight: Tensor | None, *rest: Any) -> Decision:
        _, _, activation, _, *tensors = rest
        parts = _parts_of(tensors)
        if len({layout_of(part) for part in parts}) > 1:
            return to_torch("the weights that share an input differ in their format or strides")
        biases = [part.bias for part in parts if part.bias is not None]
        if any(bias.dtype != x.dtype or not bias.is_contiguous() for bias in biases):
            return to_torch("a bias is not a contiguous vector of x's dtype")
        n, k = x.shape
        rows = [len(part.w) for part in parts]
        m = sum(rows)
        alignment = math.gcd(*(row_alignment(part.w) for part in parts))
        scales = parts[0].scales
        if scales is None:
            plain = _plan.GemmProblem("fused_linear", x.dtype, n, m, k, alignment)
            key = tuning.call_key(x.dtype, n, m, k)
        else:
            layout = WeightLayout.of(parts[0].w, scales)._replace(m=m, alignment=alignment)
            plain = layout.problem("fused", x.dtype, n)
            key = layout.tuning_key(x.dtype, n)
        if reason := _plan.gemm_unsupported(card.arch, plain):
            return to_torch(reason)

        rows += [0] * (MAX_PARTS - len(parts))
        if norm_weight is not None and norm_weight.dtype == x.dtype and row_alignment(norm_weight) == MAX_ALIGNMENT:
            normed = plain.fused(rows, bool(activation), True)
            if _plan.has_normed_kernel(card.arch, normed):
                return FusedDecision(_ONE_LAUNCH, GemmDecision.of(_ONE_LAUNCH, normed), False)
        route = _ONE_LAUNCH if norm_weight is None else _NORM_FIRST
        gemm: Any = GemmDecision.of(route, plain.fused(rows, bool(activation), False))
        # These are the kernels of `linear`, so its tuned plan serves. torch would take more launches.
        if tuning.lookup(card, key) != TORCH:
            gemm = gemm.tuned(card, key, torch_can_win=False)
        return FusedDecision(gemm.route, gemm, norm_weight is not None)

    def launch(self, decision: FusedDecision, x: Tensor, norm_weight: Tensor | None, *rest: Any) -> Tensor:
        eps, offset, activation, residual, *tensors = rest
        if decision.norm_first:
            x, _ = NORM.launch(decision, x, None, norm_weight, eps, offset, 0, False)
            norm_weight = None
        residual = None if residual is None else residual.contiguous()
        _, choice = decision.gemm.selector
        return _fused_linear(as_gemm_input(x), norm_weight, eps, offset, activation, residual, *tensors, choice)

    def planned_launches(
        self, card: Card, decision: FusedDecision, x: Tensor, norm_weight: Tensor | None, *_: object
    ) -> list[_plan.PlannedLaunch]:
        norm = NORM.planned_launches(card, decision, x, None, norm_weight) if decision.norm_first else []
        return [*norm, *decision.gemm.launches(card)]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        cases = (1, 1032, 0), (3, 512, 32), (1, 1024, 128), (2, 320, "fp8-block"), (1, 352, "mxfp4"), (17, 1024, 0)
        for n, k, weights in cases:
            x = random(n, k, dtype=dtype)
            norm = random(k, dtype=dtype), 1e-6, float(n == 3)
            parts = [_random_part(weights, m, k, dtype, has_bias=n == 3) for m in (52, 52, 19)]
            yield x, *norm, NO_ACTIVATION, None, *flattened(parts)
            yield x, *norm, GELU_TANH if n == 3 else SILU, None, *flattened(parts[:2])
            yield x, None, 0.0, 0.0, NO_ACTIVATION, random(n, 19, dtype=dtype), *flattened(parts[2:])


def _random_part(weights: Any, m: int, k: int, dtype: torch.dtype, *, has_bias: bool) -> Part:
    part = Part(*random_weight(weights, m, k, dtype)) if weights else Part(random(m, k, dtype=dtype) * k**-0.5)
    return part._replace(bias=random(m, dtype=dtype)) if has_bias else part


FUSED_LINEAR = register(FusedLinear())
