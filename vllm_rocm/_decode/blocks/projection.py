"""The linear layers that share an input, with the norm in front of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._ops.gemm.before_norm import LINEAR_BEFORE_NORM, can_split_norm
from vllm_rocm._ops.gemm.fused_linear import (
    FUSED_LINEAR,
    MIXED_LAYOUTS,
    NO_ACTIVATION,
    Linear,
    activated,
    can_share_a_launch,
    flattened,
)
from vllm_rocm._ops.norm import ADD_RESIDUAL, NORM
from vllm_rocm._runtime.trace import record_fallback


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return NORM(x, residual, *self, 0 if residual is None else ADD_RESIDUAL, False)[0]


class Residual(NamedTuple):
    """The residual stream. The product that wrote it may have done the first half of the norm that reads it next."""

    x: Tensor
    weighted: Tensor | None = None
    squares: Tensor | None = None


class Projection(NamedTuple):
    linears: tuple[Linear, ...]
    norm: Norm | None
    activation: int
    why_apart: str | None  # Why the layers can't share a launch.

    @classmethod
    def of(cls, linears: Sequence[Linear], norm: Norm | None = None, activation: int = NO_ACTIVATION) -> "Projection":
        return cls(tuple(linears), norm, activation, _why_apart(linears, activation))

    @property
    def split_norm(self) -> Norm | None:
        """Its norm, if the product before it can do the first half of that."""
        return self.norm if self.norm and self._can_split(self.norm, self.linears[0].weight.k) else None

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

    def of_residual(self, stream: Residual) -> Tensor:
        if stream.squares is None or (norm := self.split_norm) is None:
            return self(stream.x)
        arguments = (
            stream.weighted,
            None,
            norm.eps,
            0.0,
            self.activation,
            None,
            *flattened(self.linears, stream.squares),
        )
        return FUSED_LINEAR(*arguments, fallback=lambda *_: self._one_by_one(stream.x, None))

    def added_to(self, residual: Tensor, x: Tensor, next_norm: Norm | None) -> Residual:
        """`next_norm` is the `split_norm` of the projection that reads the result."""
        weight, bias = self.linears[0]
        if next_norm is None or not self._can_split(next_norm, weight.m):
            return Residual(self(x, residual))
        arguments = x, residual, *weight.operands, bias, next_norm.weight, next_norm.offset
        return Residual(*LINEAR_BEFORE_NORM(*arguments, fallback=lambda *_: (self(x, residual),)))

    def _can_split(self, norm: Norm, columns: int) -> bool:
        quantized = [weight for weight, _ in self.linears if not weight.is_dense]
        if self.why_apart or not quantized or quantized[0].order is not None:
            return False
        return can_split_norm(quantized[0], norm.weight.dtype, columns)

    def _one_by_one(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """The products are still ours, and torch joins them."""
        if self.norm:
            x = self.norm(x)
        y = activated(torch.cat([one(x) for one in self.linears], 1), self.activation)
        return y if residual is None else y + residual


class Projections(NamedTuple):
    """Layers that share an input, and whose results are wanted apart. Neighbours share a launch where they can."""

    launches: tuple[Projection, ...]

    @classmethod
    def of(cls, linears: Sequence[Linear], norm: Norm) -> "Projections":
        groups: list[list[Linear]] = []
        for one in linears:
            if groups and not _why_apart([*groups[-1], one]):
                groups[-1].append(one)
            else:
                groups.append([one])
        return cls(tuple(Projection.of(group, norm) for group in groups))

    @property
    def split_norm(self) -> Norm | None:
        return next(filter(None, (launch.split_norm for launch in self.launches)), None)

    def of_residual(self, stream: Residual) -> list[Tensor]:
        results: list[Tensor] = []
        for launch in self.launches:
            results += launch.of_residual(stream).split_with_sizes([one.weight.m for one in launch.linears], 1)
        return results


def _why_apart(linears: Sequence[Linear], activation: int = NO_ACTIVATION) -> str | None:
    if not all(_same_order(linears[0].weight.order, other.weight.order) for other in linears[1:]):
        return "the weights that share an input differ in the order of their columns"
    return None if can_share_a_launch(linears, activation) else MIXED_LAYOUTS


def _same_order(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)
