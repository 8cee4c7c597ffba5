"""A whole hyper-connection in two launches, for a few tokens."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._ops.core.definition import Arguments, Decision, register, to_torch
from vllm_rocm._ops.core.layout import with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._ops.hyper.mix import MIX_STREAMS, STREAM_SILU
from vllm_rocm._ops.hyper.streams import (
    InjectingOp,
    aligned,
    injected,
    kernel_source,
    normed_by_stream,
    why_dtypes_differ,
)
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.errors import ArgumentError
from vllm_rocm._runtime.trace import Route
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.spec import DENSE, sample_specs

_KERNELS = Decision(Route("hyper_connection", "few tokens, so two launches do the injection, the norm and the mix"))
_hyper_connection = PRIVATE.hyper_connection.default
_ANY_ARCH = _plan.archs()[0]

Results = tuple[Tensor, Tensor, Tensor]


def _weights(*arguments: Any) -> tuple[PackedWeight, PackedWeight]:
    *_, down_packing, down, rank, _, up_packing, up, columns = arguments
    return PackedWeight(down_packing, down, rank, columns), PackedWeight(up_packing, up, columns, rank)


def _empty_results(x: Any, branch: Any, _: Any, __: Any, streams: int, *rest: Any) -> Results:
    *_, inject, _, _, columns = rest
    like = branch if x is None else x
    widths = columns, columns // streams, 0 if inject is None else streams
    new, mixed, logits = (like.new_empty(like.shape[0], width) for width in widths)
    return new, mixed, logits


class ConnectStreams(InjectingOp):
    """Returns the new streams, the input of the next block, and the logits by which its branch will be injected.

    With Z the streams' norm, that input is the mean over the streams of `Z * sigmoid(up(silu(down(Z) / streams)))`,
    and the logits are `inject(Z)`. Without `inject`, they have no columns.

    The kernels round a two-level weight to the streams' dtype, so in float16 it must lie within that range.
    """

    name = "hyper_connection"
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, x: Tensor | None, branch: Tensor | None, logits: Tensor | None, norm_weight: Tensor, streams: int,
        eps: float, offset: float, down_packing: int, down: Tensor, down_rows: int, inject: Tensor | None,
        up_packing: int, up: Tensor, up_rows: int,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        new = injected(x, branch, logits, streams)
        normed = normed_by_stream(new, norm_weight, streams, eps, offset).flatten(1)
        weights = _weights(down_packing, down, down_rows, inject, up_packing, up, up_rows)
        first, second = (weight.dequantize(normed.dtype) for weight in weights)
        gates = STREAM_SILU.reference(normed @ first.T, streams) @ second.T
        mixed, new_logits = MIX_STREAMS.reference(normed, gates, inject, streams)
        return new, mixed.to(new.dtype), new_logits.to(new.dtype)

    def fake(self, *arguments: Any) -> Results:
        return _empty_results(*arguments)

    def validate(self, *arguments: Any) -> None:
        super().validate(*arguments)
        x, branch, _, _, streams, *_, inject, _, _, columns = arguments
        like, width = self.source_of(x, branch, streams)
        if columns != streams * width:
            raise ArgumentError(f"{self.name}: up has {columns} rows; expected {streams * width}")
        for name, weight in zip(("down", "up"), _weights(*arguments), strict=True):
            shape = (weight.m, weight.k) if weight.is_dense else weight.data.shape
            check_tensor(self.name, name, weight.data, shape, like)
        if inject is not None:
            check_tensor(self.name, "inject", inject, (streams, columns), like, floats=True)

    def why_not(self, *arguments: Any) -> str | None:
        """Why the kernels can't take a call, which more launches may still serve. It is the same on every arch."""
        *_, inject, _, _, _ = arguments
        dense = (weight.data for weight in _weights(*arguments) if weight.is_dense)
        reason = why_dtypes_differ([*arguments[:4], inject, *dense])
        return reason or _plan.connection_unsupported(_ANY_ARCH, self._problem(*arguments))

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = self.why_not(*arguments)
        return to_torch(reason) if reason else _KERNELS

    def launch(self, decision: Decision, *arguments: Any) -> Results:
        x, branch, logits, norm_weight, *between, inject, up_packing, up, up_rows = arguments
        source = *kernel_source(x, branch, logits), with_aligned_rows(norm_weight)
        return _hyper_connection(*source, *between, aligned(inject), up_packing, up, up_rows)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return _plan.connection_launches(card.arch, self._problem(*arguments))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """One for each set of kernels. The first is a model's last, and the second starts from an embedding."""
        for number, spec in enumerate([DENSE, DENSE, *sample_specs()]):
            tokens = (9, 3, 1)[min(number, 2)]
            columns, rank = 2 * 128, spec.fitting(160)
            # The streams and the injection's rows have a mean, so that no logit is the small rest of a large sum.
            x, branch = (random(tokens, width, dtype=dtype) + 1 for width in (columns, columns // 2))
            source = (x, branch, random(tokens, 2, dtype=dtype)) if number != 1 else (None, branch, None)
            norm = (random(columns, dtype=dtype) + 2) / 256, 2, 1e-6, 0.0
            inject = random(2, columns, dtype=dtype) + 1 if number else None
            down, up = spec.random(rank, columns, dtype), spec.random(columns, rank, dtype)
            yield *source, *norm, *down.operands, inject, *up.operands

    def _problem(self, *arguments: Any) -> _plan.ConnectionProblem:
        x, branch, _, _, streams, *_, inject, _, _, _ = arguments
        like, _ = self.source_of(x, branch, streams)
        layouts = (WeightLayout.of(weight) for weight in _weights(*arguments))
        down, up = (layout.problem(layout.traits.fused_op, like.dtype, 1) for layout in layouts)
        return _plan.ConnectionProblem(self.streams_problem(x, branch, streams), down, up, inject is not None)


HYPER_CONNECTION = register(ConnectStreams())
