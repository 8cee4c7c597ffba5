"""A hyper-connection, which stands between two blocks in place of a residual's sum and a norm.

few tokens     injection + norm + down, inject | SiLU + up + mix
a prompt       injection + norm | down | SiLU | up | mix + inject
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._decode.blocks.projection import Projection
from vllm_rocm._ops.core.definition import Arguments
from vllm_rocm._ops.gemm.fused_linear import Linear
from vllm_rocm._ops.hyper.connection import HYPER_CONNECTION
from vllm_rocm._ops.hyper.mix import MIX_STREAMS, STREAM_SILU
from vllm_rocm._ops.hyper.streams import STREAM_NORM
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._weights.packed import dense


class Streams(NamedTuple):
    """The residual, with a branch that the next launch will inject. `InjectingOp` describes the three tensors."""

    stream_count: int
    x: Tensor | None
    branch: Tensor | None = None
    logits: Tensor | None = None

    @classmethod
    def repeating(cls, embeddings: Tensor, stream_count: int) -> "Streams":
        return cls(stream_count, None, embeddings)

    @property
    def source(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The first arguments of an op that injects."""
        return self.x, self.branch, None if self.branch is None else self.logits

    def with_branch(self, branch: Tensor) -> "Streams":
        return self._replace(branch=branch)

    def injected(self) -> Tensor:
        if self.branch is None and self.x is not None:
            return self.x
        return STREAM_NORM(*self.source, None, self.stream_count, 0.0, 0.0)[0]


class StreamNorm(NamedTuple):
    """An RMSNorm of each stream by itself. Its weight is as wide as all of them, or as one."""

    weight: Tensor
    eps: float
    offset: float
    stream_count: int

    @property
    def operands(self) -> tuple[Tensor, int, float, float]:
        return self.weight, self.stream_count, self.eps, self.offset

    def __call__(self, x: Tensor) -> Tensor:
        return STREAM_NORM(x, None, None, *self.operands)[1]


class HyperConnection(NamedTuple):
    norm: StreamNorm
    down: Projection
    up: Projection
    inject: Projection | None  # It is dense. The connection in front of the head has none.
    has_plain_products: bool  # The two launches take no bias, no moved columns and no value beyond the dtype's range.

    @classmethod
    def of(cls, norm: StreamNorm, down: Linear, up: Linear, inject: Linear | None) -> "HyperConnection":
        dtype, count, columns = norm.weight.dtype, norm.stream_count, up.weight.m
        inject_shape = (count, columns) if inject is None else (inject.weight.m, inject.weight.k)
        if columns % count or (down.weight.m, down.weight.k, *inject_shape) != (up.weight.k, columns, count, columns):
            raise UnsupportedError("a hyper-connection's sizes are not those of its weights")
        if reason := _plan.streams_unsupported(_plan.StreamsProblem(dtype, 1, count, columns // count)):
            raise UnsupportedError(f"in a hyper-connection, {reason}")
        if _plan.streams_unsupported(_plan.StreamsProblem(dtype, 1, count, down.weight.m)):
            raise UnsupportedError(f"a hyper-connection's rank of {down.weight.m} is no multiple of 8, or too large")
        if inject is not None and not inject.weight.is_dense:
            # Its few rows are not worth a second decoder in the kernel.
            inject = inject._replace(weight=dense(inject.weight.dequantize(dtype)))
        are_plain = all(
            bias is None and weight.order is None and not (weight.exceeds_fp16 and dtype == torch.float16)
            for weight, bias in filter(None, (down, up, inject))
        )
        last = None if inject is None else Projection.of([inject])
        return cls(norm, Projection.of([down]), Projection.of([up]), last, are_plain)

    def token_bytes(self) -> int:
        return 9 * self.up.rows  # The old and the new streams, their norm, the gates, and the branch and the result.

    def arguments(self, streams: Streams) -> Arguments:
        """Those of `HYPER_CONNECTION`."""
        down, up = (projection.linears[0].weight.operands for projection in (self.down, self.up))
        return *streams.source, *self.norm.operands, *down, self._inject_rows(), *up

    def __call__(self, streams: Streams) -> tuple[Tensor, Streams]:
        """Returns the next block's input, and the streams to which its branch is to be given."""
        arguments = self.arguments(streams)
        if not self.has_plain_products or HYPER_CONNECTION.why_not(*arguments):
            return self._one_by_one(streams)
        x, mixed, logits = HYPER_CONNECTION(*arguments)
        return mixed, Streams(streams.stream_count, x, None, None if self.inject is None else logits)

    def _one_by_one(self, streams: Streams) -> tuple[Tensor, Streams]:
        count = streams.stream_count
        x, normed = STREAM_NORM(*streams.source, *self.norm.operands)
        gates = self.up(STREAM_SILU(self.down(normed), count))
        inject = self._inject_rows()
        if not self.has_plain_products or MIX_STREAMS.why_not(normed, gates, inject, count):
            inject = None
        mixed, logits = MIX_STREAMS(normed, gates, inject, count)
        if inject is None:
            logits = None if self.inject is None else self.inject(normed)
        return mixed, Streams(count, streams.x if streams.branch is None else x, None, logits)

    def _inject_rows(self) -> Tensor | None:
        return None if self.inject is None else self.inject.linears[0].weight.data
