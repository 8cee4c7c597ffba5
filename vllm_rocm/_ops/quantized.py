"""Products with quantized weights, at any number of tokens."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.definition import Arguments, Decision, LayerCall, TunableOp, register, to_torch
from vllm_rocm._ops.eligibility import autocast_target
from vllm_rocm._ops.formats import WeightLayout, random_weight, rows_of, tensors_of
from vllm_rocm._ops.gemm import GemmDecision, product_fake
from vllm_rocm._ops.layers import FLOAT_FORMATS, Layer, LinearLayer, random
from vllm_rocm._ops.layout import as_gemm_input
from vllm_rocm._ops.raw import PRIVATE, RawOp
from vllm_rocm._runtime import tuning
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._runtime.trace import Route
from vllm_rocm._weights.fp8 import BLOCK
from vllm_rocm._weights.nibbles import slabs

SLAB_ELEMENTS = 120 << 20  # 252 MB of 16-bit values. The BLAS is fastest on a whole weight.
REFERENCE_ELEMENTS = 1 << 23

_quantized_gemm = PRIVATE.quantized_gemm.default
_dequantize = PRIVATE.dequantize.default


def checked_input(name: str, x: Tensor, k: int, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """x and the bias, in the dtype of the product."""
    if not x.is_floating_point() or x.shape[-1:] != (k,):
        raise ValueError(f"{name}: x is {dtype_name(x.dtype)} {list(x.shape)}; expected rows of k = {k} floats")
    if x.device != w.device:
        raise ValueError(f"{name}: x is on device {x.device}, and the weight on {w.device}")
    if torch._C._is_any_autocast_enabled() and (dtype := autocast_target(x)):
        return x.to(dtype), None if bias is None else bias.to(dtype)
    return x, bias


class _Ways(NamedTuple):
    """The two ways that a call can take. Up to 32 tokens there is only the first."""

    in_registers: GemmDecision
    in_slabs: Decision | None
    prefers_slabs: bool


def _ways(arch: _plan.Arch, dtype: torch.dtype, n: int, layout: WeightLayout) -> _Ways | str:
    """A string says why no kernel takes the call."""
    problem = layout.problem("product", dtype, n)
    if reason := _plan.gemm_unsupported(arch, problem):
        return reason
    if n <= _plan.MAX_SKINNY_TOKENS:
        op = "wvSplitK_int4_g" if layout.format == "int4" else layout.op("product")
        route = Route(op, "few tokens, so the weight is decoded in registers")
        return _Ways(GemmDecision.of(route, problem), None, False)
    route = Route(layout.op("product"), "more than 32 tokens, which share each weight that is decoded in registers")
    slab_route = Route(layout.op("dequantize"), "many tokens, so slabs of the weight are dequantized for the BLAS")
    return _Ways(GemmDecision.of(route, problem), Decision(slab_route), _plan.prefers_blas(arch, problem))


@tuning.cached_until_changed
def _decide(card: Card, x_shape: torch.Size, dtype: torch.dtype, layout: WeightLayout, exceeds_fp16: bool) -> Decision:
    n = math.prod(x_shape[:-1])
    ways = _ways(card.arch, dtype, n, layout)
    if isinstance(ways, str):
        return to_torch(ways)
    if n == 0:
        return ways.in_registers
    key = layout.tuning_key(dtype, n)
    if ways.in_slabs:
        if exceeds_fp16 and dtype == torch.float16:
            return to_torch("above 32 tokens the kernels round the weight to float16, whose range it may exceed")
        if tuning.lookup(card, key) == ways.in_slabs.route.op:
            return ways.in_slabs
    tuned = ways.in_registers.tuned(card, key, torch_can_win=False)
    is_default = tuned is ways.in_registers
    return ways.in_slabs if ways.in_slabs and ways.prefers_slabs and is_default else tuned


def _is_per_column(bias: Tensor, x: Tensor, m: int) -> bool:
    width = bias.shape[-1] if bias.dim() else 1
    return bias.dtype == x.dtype and bias.dim() <= x.dim() and bias.numel() == width and width in (1, m)


def _slabs(m: int, k: int) -> Iterator[slice]:
    """They are about equally tall, because the BLAS is slow on a short last one."""
    count = -(-m // max(BLOCK, SLAB_ELEMENTS // k // BLOCK * BLOCK))
    return slabs(m, k, -(-m // (count * BLOCK)) * BLOCK * k, BLOCK)


def _product_in_slabs(x: Tensor, w: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None) -> Tensor:
    m = w.shape[0]
    k = x.shape[-1]
    is_one_slab = m * k <= SLAB_ELEMENTS
    # With a bias, F.linear may round the product before it adds that.
    if is_one_slab and bias is None:
        return F.linear(x, _dequantize(x, w, scales, zeros))
    tokens = x.reshape(-1, k)
    if is_one_slab:
        return F.linear(tokens, _dequantize(x, w, scales, zeros), bias).view(*x.shape[:-1], m)
    y = tokens.new_empty(len(tokens), m)
    for slab in _slabs(m, k):
        dense = _dequantize(x, *rows_of(w, scales, zeros, slab))
        if bias is None:
            torch.mm(tokens, dense.T, out=y[:, slab])
        else:
            torch.addmm(bias[slab], tokens, dense.T, out=y[:, slab])
        del dense  # Or two slabs would be alive at once.
    return y.view(*x.shape[:-1], m)


def exact_product(x: Tensor, w: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None) -> Tensor:
    """In fp32, so that the result is rounded once here too, and no weight has to fit x's dtype."""
    weight = tensors_of(w, scales, zeros)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        all_slabs = slabs(len(w), weight.k, REFERENCE_ELEMENTS, BLOCK)
        y = torch.cat([F.linear(wide, weight.rows(slab).dequantize(wide.dtype)) for slab in all_slabs], -1)
    return (y if bias is None else y + bias.expand_as(y)).to(x.dtype)


class QuantizedProduct(TunableOp):
    """An op whose arguments are x, the codes, the scales, the zero points, one of its own, and the bias."""

    @abstractmethod
    def may_exceed_fp16(self, scales: Tensor, own: Any) -> bool:
        """Whether rounding the weight to fp16 could overflow."""

    def fake(self, x: Tensor, w: Tensor, *_: Any) -> Tensor:
        return product_fake(x, w)

    def route(self, card: Card, x: Tensor, w: Tensor, scales: Tensor, *rest: Any) -> Decision:
        _, own, bias = rest
        if bias is not None and not _is_per_column(bias, x, len(w)):
            return to_torch("the bias is not one value a column in x's dtype")
        return _decide(card, x.shape, x.dtype, WeightLayout.of(w, scales), self.may_exceed_fp16(scales, own))

    def launch(self, decision: Decision, x: Tensor, w: Tensor, scales: Tensor, *rest: Any) -> Tensor:
        zeros, _, bias = rest
        if bias is not None and bias.shape != w.shape[:1]:
            bias = bias.reshape(-1).expand(len(w))
        if isinstance(decision, GemmDecision):
            return _quantized_gemm(as_gemm_input(x), w, scales, zeros, bias, decision.selector[1])
        return _product_in_slabs(as_gemm_input(x), w, scales, zeros, bias)

    def planned_launches(
        self, card: Card, decision: Decision, x: Tensor, w: Tensor, scales: Tensor, *_: Any
    ) -> list[_plan.PlannedLaunch]:
        if isinstance(decision, GemmDecision):
            return decision.launches(card)
        layout = WeightLayout.of(w, scales)
        heights = dict.fromkeys(slab.stop - slab.start for slab in _slabs(layout.m, layout.k))
        problems = (layout._replace(m=rows).problem("dequantize", x.dtype, 1) for rows in heights)
        return [_plan.gemm_plans(card.arch, problem)[0].launches[0] for problem in problems]

    def tuning_key(self, x: Tensor, w: Tensor, scales: Tensor, *_: Any) -> str:
        return WeightLayout.of(w, scales).tuning_key(x.dtype, len(x))

    def candidates(self, card: Card, x: Tensor, w: Tensor, scales: Tensor, *_: Any) -> dict[str, Decision]:
        ways = _ways(card.arch, x.dtype, len(x), WeightLayout.of(w, scales))
        if isinstance(ways, str):
            return {}
        kernels = ways.in_registers.candidates(card)
        blas = {ways.in_slabs.route.op: ways.in_slabs} if ways.in_slabs else {}
        return blas | kernels if ways.prefers_slabs else kernels | blas


def _dequantize_fake(x: Tensor, w: Tensor, *_: Any) -> Tensor:
    return x.new_empty(w.shape[0], x.shape[-1])


class QuantizedLinear(QuantizedProduct):
    name = "quantized_linear"
    family = "fp8_mxfp4"
    weights = ("codes", "scales", "zeros")
    raw_ops = (
        RawOp("quantized_gemm", product_fake, is_public=False),
        RawOp("dequantize", _dequantize_fake, is_public=False),
    )

    def reference(
        self, x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, exceeds_fp16: bool, bias: Tensor | None
    ) -> Tensor:
        return exact_product(x, codes, scales, zeros, bias)

    def may_exceed_fp16(self, scales: Tensor, exceeds_fp16: bool) -> bool:
        return exceeds_fp16

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for name in FLOAT_FORMATS:
            weight = random_weight(name, 136, 352, dtype)
            for n in (1, 4, 19, 40, 400):
                yield random(n, 352, dtype=dtype), *weight, False, random(136, dtype=dtype) if n == 4 else None

    def layer_call(self, layer: Layer, tokens: int, dtype: torch.dtype, device: str) -> LayerCall | None:
        if not isinstance(layer, LinearLayer) or not layer.float_format:
            return None
        x = random(tokens, layer.k, dtype=dtype, device=device)
        weight = random_weight(layer.float_format, layer.m, layer.k, dtype, device)
        bias = random(layer.m, dtype=dtype, device=device) if layer.bias else None
        return LayerCall(layer.name, (x, *weight, False, bias))


QUANTIZED_LINEAR = register(QuantizedLinear())
