"""A product that also does the work on either side of it, so that a decoder's layer takes few launches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import MAX_ALIGNMENT, as_gemm_input, row_alignment
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.gemm.decision import GemmDecision
from vllm_rocm._ops.gemm.dense import linear
from vllm_rocm._ops.gemm.quantized import quantized_linear
from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime import tuning
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import TORCH, Route
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.spec import DENSE, WeightSpec, sample_specs

NO_ACTIVATION = 0
SILU = 1
GELU_TANH = 2

MAX_PARTS = 3
MIXED_LAYOUTS = "the weights that share an input differ in their format or strides"
_TENSORS_OF_A_PART = 4
_ONE_LAUNCH = Route("fused_linear", "one launch for the product and the work around it")
_NORM_FIRST = Route("fused_linear", "no kernel has the norm in its prologue for this call, so that is a launch too")
_fused_linear = PRIVATE.fused_linear.default


class Linear(NamedTuple):
    """A linear layer as plain values."""

    weight: PackedWeight
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight.is_dense:
            return linear(x, self.weight.codes, self.bias)
        return quantized_linear(x, self.weight, self.bias)

    def layout(self) -> tuple[Any, ...]:
        """What all the layers of one launch must have in common."""
        format, *tensors = self.weight.operands
        has_row_scales = not self.weight.is_dense and len(self.weight.scales) == len(self.weight.codes)
        return format, has_row_scales, *(None if t is None else (t.dtype, t.shape[1:], t.stride(0)) for t in tensors)


def flattened(linears: Sequence[Linear]) -> tuple[Any, ...]:
    """The op's last arguments, since a schema has no structures. The layers must have one format."""
    tensors = (tensor for weight, bias in linears for tensor in (weight.codes, weight.scales, weight.zeros, bias))
    absent = (None,) * _TENSORS_OF_A_PART * (MAX_PARTS - len(linears))
    return linears[0].weight.format, *tensors, *absent


def _linears_of(format: int, *tensors: Any) -> list[Linear]:
    parts = (
        tensors[at : at + _TENSORS_OF_A_PART] for at in range(0, MAX_PARTS * _TENSORS_OF_A_PART, _TENSORS_OF_A_PART)
    )
    return [
        Linear(PackedWeight(format, codes, scales, zeros), bias)
        for codes, scales, zeros, bias in parts
        if codes is not None
    ]


def activated(gate_and_up: Tensor, activation: int) -> Tensor:
    if activation == NO_ACTIVATION:
        return gate_and_up
    gate, up = gate_and_up.chunk(2, -1)
    return (F.silu(gate) if activation == SILU else F.gelu(gate, approximate="tanh")) * up


def _empty_result(x: Tensor, norm_weight: Any, eps: Any, offset: Any, activation: int, _: Any, *rest: Any) -> Tensor:
    rows = sum(each.weight.codes.shape[0] for each in _linears_of(*rest))
    return x.new_empty(x.shape[0], rows // 2 if activation else rows)


@dataclass(frozen=True, slots=True)
class FusedDecision(Decision):
    gemm: GemmDecision
    norm_first: bool


class FusedLinear(Op):
    """`residual + activated(rms_norm(x) @ cat(weights).T + cat(biases))`. Only x and one weight are required."""

    name = "fused_linear"
    category = "fused"
    raw_ops = (RawOp("fused_linear", _empty_result, is_public=False),)

    def reference(
        self, x: Tensor, norm_weight: Tensor | None, eps: float, offset: float, activation: int,
        residual: Tensor | None, format: int,
        w0: Tensor, scales0: Tensor | None, zeros0: Tensor | None, bias0: Tensor | None,
        w1: Tensor | None, scales1: Tensor | None, zeros1: Tensor | None, bias1: Tensor | None,
        w2: Tensor | None, scales2: Tensor | None, zeros2: Tensor | None, bias2: Tensor | None,
    ) -> Tensor:  # fmt: skip
        if norm_weight is not None:
            x, _ = NORM.reference(x, None, norm_weight, eps, offset, 0, False)
        products = []
        for weight, bias in _linears_of(
            format, w0, scales0, zeros0, bias0, w1, scales1, zeros1, bias1, w2, scales2, zeros2, bias2
        ):
            product = F.linear(x.float(), weight.dequantize(torch.float32))
            products.append(product if bias is None else product + bias)
        y = activated(torch.cat(products, -1), activation)
        return (y if residual is None else y + residual).to(x.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def route(self, card: Card, x: Tensor, norm_weight: Tensor | None, *rest: Any) -> Decision:
        _, _, activation, _, *weights = rest
        linears = _linears_of(*weights)
        if len({each.layout() for each in linears}) > 1:
            return to_torch(MIXED_LAYOUTS)
        biases = [each.bias for each in linears if each.bias is not None]
        if any(bias.dtype != x.dtype or not bias.is_contiguous() for bias in biases):
            return to_torch("a bias is not a contiguous vector of x's dtype")
        rows = [len(each.weight.codes) for each in linears]
        alignment = math.gcd(*(row_alignment(each.weight.codes) for each in linears))
        layout = WeightLayout.of(*weights[:3])._replace(m=sum(rows), alignment=alignment)
        plain = layout.problem(layout.traits.fused_op, x.dtype, len(x))
        key = layout.tuning_key(x.dtype, len(x))
        if reason := _plan.gemm_unsupported(card.arch, plain):
            return to_torch(reason)

        rows += [0] * (MAX_PARTS - len(linears))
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
        eps, offset, activation, residual, *weights = rest
        if decision.norm_first:
            x, _ = NORM.launch(decision, x, None, norm_weight, eps, offset, 0, False)
            norm_weight = None
        residual = None if residual is None else residual.contiguous()
        _, choice = decision.gemm.selector
        return _fused_linear(as_gemm_input(x), norm_weight, eps, offset, activation, residual, *weights, choice)

    def planned_launches(
        self, card: Card, decision: FusedDecision, x: Tensor, norm_weight: Tensor | None, *_: object
    ) -> list[_plan.PlannedLaunch]:
        norm = NORM.planned_launches(card, decision, x, None, norm_weight) if decision.norm_first else []
        return [*norm, *decision.gemm.launches(card)]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        shapes = itertools.cycle([(3, 512), (1, 1024), (2, 320), (1, 352)])
        cases = (DENSE, (1, 1032)), *zip(sample_specs(), shapes, strict=False), (DENSE, (17, 1024))
        for spec, (n, least_k) in cases:
            k = spec.fitting(least_k)
            x = random(n, k, dtype=dtype)
            norm = random(k, dtype=dtype), 1e-6, float(n == 3)
            parts = [_random_linear(spec, m, k, dtype, has_bias=n == 3) for m in (52, 52, 19)]
            yield x, *norm, NO_ACTIVATION, None, *flattened(parts)
            yield x, *norm, GELU_TANH if n == 3 else SILU, None, *flattened(parts[:2])
            yield x, None, 0.0, 0.0, NO_ACTIVATION, random(n, 19, dtype=dtype), *flattened(parts[2:])


def _random_linear(spec: WeightSpec, m: int, k: int, dtype: torch.dtype, *, has_bias: bool) -> Linear:
    weight = spec.random(m, k, dtype)
    if weight.is_dense:
        weight.codes.mul_(k**-0.5)
    return Linear(weight, random(m, dtype=dtype) if has_bias else None)


FUSED_LINEAR = register(FusedLinear())
