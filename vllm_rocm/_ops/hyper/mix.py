"""What follows each of a hyper-connection's two products, where those are launches of their own."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.hyper.streams import aligned, stream_width, why_dtypes_differ, widened
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_SILU_KERNEL = Decision(Route("stream_silu", "one launch for the mean over the streams and its SiLU"))
_MIX_KERNEL = Decision(Route("mix_streams", "one launch for the gates, the mean over the streams and the logits"))
_stream_silu = PRIVATE.stream_silu.default
_mix_streams = PRIVATE.mix_streams.default


def _empty_activations(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _empty_mix(normed: Tensor, gates: Tensor, inject: Tensor | None, streams: int) -> tuple[Tensor, Tensor]:
    tokens, columns = normed.shape
    return normed.new_empty(tokens, columns // streams), normed.new_empty(tokens, 0 if inject is None else streams)


class StreamSilu(Op):
    """`silu(x / streams)`."""

    name = "stream_silu"
    category = "streams"
    raw_ops = (RawOp(name, _empty_activations, is_public=False),)

    def reference(self, x: Tensor, streams: int) -> Tensor:
        return F.silu(widened(x) / streams).to(x.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_activations(*arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = _plan.streams_unsupported(self._problem(*arguments))
        return to_torch(reason) if reason else _SILU_KERNEL

    def launch(self, decision: Decision, x: Tensor, streams: int) -> Tensor:
        return _stream_silu(with_aligned_rows(x), streams)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.stream_silu_launch(self._problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        yield 4 * random(5, 328, dtype=dtype), 3

    def _problem(self, x: Tensor, streams: int) -> _plan.StreamsProblem:
        return _plan.StreamsProblem(x.dtype, len(x), streams, stream_width(self.name, "x", x, min(streams, 1)))


class MixStreams(Op):
    """Returns the mean over the streams of `normed * sigmoid(gates)`, and the logits `normed @ inject.T`.

    `normed` and `gates` are `[tokens, streams * width]`. Without `inject`, the logits have no columns.
    """

    name = "mix_streams"
    category = "streams"
    raw_ops = (RawOp(name, _empty_mix, is_public=False),)

    def reference(self, normed: Tensor, gates: Tensor, inject: Tensor | None, streams: int) -> tuple[Tensor, Tensor]:
        wide = widened(normed)
        mixed = (wide * widened(gates).sigmoid()).unflatten(1, (streams, -1)).mean(1)
        logits = wide @ (wide[:0] if inject is None else inject.to(wide.dtype)).T
        return mixed.to(normed.dtype), logits.to(normed.dtype)

    def fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return _empty_mix(*arguments)

    def validate(self, normed: Tensor, gates: Tensor, inject: Tensor | None, streams: int) -> None:
        stream_width(self.name, "normed", normed, streams)
        check_tensor(self.name, "gates", gates, normed.shape, normed, floats=True)
        if inject is not None:
            check_tensor(self.name, "inject", inject, (streams, normed.shape[1]), normed, floats=True)

    def why_not(self, normed: Tensor, gates: Tensor, inject: Tensor | None, streams: int) -> str | None:
        reason = why_dtypes_differ([normed, gates, inject])
        return reason or _plan.mix_unsupported(self._problem(normed, streams), inject is not None)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = self.why_not(*arguments)
        return to_torch(reason) if reason else _MIX_KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, streams = arguments
        return _mix_streams(*map(aligned, tensors), streams)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        normed, *_, streams = arguments
        return [_plan.mix_streams_launch(card.arch, self._problem(normed, streams))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for streams, inject in ((3, random(3, 3 * 520, dtype=dtype)), (5, None)):
            yield random(4, streams * 520, dtype=dtype), 2 * random(4, streams * 520, dtype=dtype), inject, streams

    def _problem(self, normed: Tensor, streams: int) -> _plan.StreamsProblem:
        width = stream_width(self.name, "normed", normed, streams)
        return _plan.StreamsProblem(normed.dtype, len(normed), streams, width)


STREAM_SILU = register(StreamSilu())
MIX_STREAMS = register(MixStreams())
