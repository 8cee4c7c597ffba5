"""The linear layers that share an input, with the norm in front of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._ops.gemm.fused_linear import (
    FUSED_LINEAR,
    MAX_PARTS,
    MIXED_LAYOUTS,
    NO_ACTIVATION,
    Linear,
    activated,
    flattened,
)
from vllm_rocm._ops.norm import ADD_RESIDUAL, NORM
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import record_fallback
from vllm_rocm._weights.packed import FORMATS


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return NORM(x, residual, *self, 0 if residual is None else ADD_RESIDUAL, False)[0]


def halves_of(layer: Linear) -> list[Linear]:
    """Views of the gate's rows and of up's, for a layer that holds both."""
    weight, bias = layer
    m = len(weight.codes) // 2
    if not weight.is_dense and len(weight.scales) != 2 * m and m % FORMATS[weight.format].block_size:
        raise UnsupportedError("a block of scales covers rows of both the gate and up")
    spans = slice(0, m), slice(m, 2 * m)
    return [Linear(weight.rows(span), None if bias is None else bias[span]) for span in spans]


class Projection(NamedTuple):
    linears: tuple[Linear, ...]
    norm: Norm | None
    activation: int
    why_apart: str | None  # Why the layers can't share a launch.

    @classmethod
    def of(cls, linears: Sequence[Linear], norm: Norm | None = None, activation: int = NO_ACTIVATION) -> "Projection":
        reasons = (_why_apart(linears[0], other) for other in linears[1:])
        return cls(tuple(linears), norm, activation, next(filter(None, reasons), None))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.why_apart:
            record_fallback(self.why_apart)
            return self._one_by_one(x, residual)
        norm = self.norm
        columns = x
        if (order := self.linears[0].weight.order) is not None:
            columns = (norm(x) if norm else x).index_select(1, order)
            norm = None
        arguments = columns, *(norm or (None, 0.0, 0.0)), self.activation, residual, *flattened(self.linears)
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
            if groups and len(groups[-1]) < MAX_PARTS and not _why_apart(groups[-1][0], one):
                groups[-1].append(one)
            else:
                groups.append([one])
        return cls(tuple(Projection.of(group, norm) for group in groups))

    def __call__(self, x: Tensor) -> list[Tensor]:
        results: list[Tensor] = []
        for launch in self.launches:
            results += launch(x).split_with_sizes([len(one.weight.codes) for one in launch.linears], 1)
        return results


def _why_apart(a: Linear, b: Linear) -> str | None:
    if not _same_order(a.weight.order, b.weight.order):
        return "the weights that share an input differ in the order of their columns"
    return None if a.layout() == b.layout() else MIXED_LAYOUTS


def _same_order(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)
