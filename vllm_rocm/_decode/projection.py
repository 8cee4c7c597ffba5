"""The linear layers that share an input, with the norm in front of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._ops.dense import linear
from vllm_rocm._ops.fused_linear import FUSED_LINEAR, MAX_PARTS, NO_ACTIVATION, Part, activated, flattened, layout_of
from vllm_rocm._ops.norm import ADDS_GATE, NORM
from vllm_rocm._ops.quantized import QUANTIZED_LINEAR
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import record_fallback
from vllm_rocm._weights.fp8 import BLOCK


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return NORM(x, residual, *self, 0 if residual is None else ADDS_GATE, False)[0]


class Linear(NamedTuple):
    part: Part
    order: Tensor | None = None  # Of the columns of an int4 weight with act-order.

    def __call__(self, x: Tensor) -> Tensor:
        w, scales, zeros, bias = self.part
        if scales is None:
            return linear(x, w, bias)
        columns = x if self.order is None else x.index_select(1, self.order)
        return QUANTIZED_LINEAR(columns, w, scales, zeros, False, bias)

    def halves(self) -> list["Linear"]:
        """Views of the gate's rows and of up's, for a layer that holds both."""
        w, scales, *_ = self.part
        if scales is not None and len(scales) != len(w) and len(w) % (2 * BLOCK):
            raise UnsupportedError("a block of fp8 scales covers rows of both the gate and up")
        halves = ((None, None) if tensor is None else tensor.chunk(2) for tensor in self.part)
        return [Linear(Part._make(half), self.order) for half in zip(*halves, strict=True)]


class Projection(NamedTuple):
    linears: tuple[Linear, ...]
    norm: Norm | None
    activation: int
    has_one_order: bool

    @classmethod
    def of(cls, linears: Sequence[Linear], norm: Norm | None = None, activation: int = NO_ACTIVATION) -> "Projection":
        first, *others = (one.order for one in linears)
        return cls(tuple(linears), norm, activation, all(_same_order(first, other) for other in others))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not self.has_one_order:
            record_fallback("the weights that share an input differ in the order of their columns")
            return self._one_by_one(x, residual)
        norm = self.norm
        columns = x
        if (order := self.linears[0].order) is not None:
            columns = (norm(x) if norm else x).index_select(1, order)
            norm = None
        parts = flattened([one.part for one in self.linears])
        arguments = columns, *(norm or (None, 0.0, 0.0)), self.activation, residual, *parts
        return FUSED_LINEAR(*arguments, fallback=lambda *_: self._one_by_one(x, residual))

    def _one_by_one(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """The products are still ours, and torch joins them."""
        if self.norm:
            x = self.norm(x)
        y = activated(torch.cat([one(x) for one in self.linears], 1), self.activation)
        return y if residual is None else y + residual


class Projections(NamedTuple):
    """Layers that share an input, and whose results are wanted apart. Neighbours of one format share a launch."""

    launches: tuple[Projection, ...]

    @classmethod
    def of(cls, linears: Sequence[Linear], norm: Norm) -> "Projections":
        groups: list[list[Linear]] = []
        for one in linears:
            if groups and len(groups[-1]) < MAX_PARTS and _can_share_a_launch(groups[-1][0], one):
                groups[-1].append(one)
            else:
                groups.append([one])
        return cls(tuple(Projection.of(group, norm) for group in groups))

    def __call__(self, x: Tensor) -> list[Tensor]:
        results: list[Tensor] = []
        for launch in self.launches:
            results += launch(x).split_with_sizes([len(one.part.w) for one in launch.linears], 1)
        return results


def _can_share_a_launch(a: Linear, b: Linear) -> bool:
    return layout_of(a.part) == layout_of(b.part) and _same_order(a.order, b.order)


def _same_order(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)
