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
from vllm_rocm._ops.hyper.streams import require_one_dtype, stream_width, widened
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_SILU_KERNEL = Decision(Route("stream_silu", "one launch for the mean over the streams and its SiLU"))
_MIX_KERNEL = Decision(Route("mix_streams", "one launch for the gates and the mean over the streams"))
_stream_silu = PRIVATE.stream_silu.default
_mix_streams = PRIVATE.mix_streams.default


def _empty_activations(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _empty_mix(normed: Tensor, gates: Tensor, streams: int) -> Tensor:
    return normed.new_empty(normed.shape[0], normed.shape[1] // streams)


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
    """The mean over the streams of `normed * sigmoid(gates)`. Both are `[tokens, streams * width]`."""

    name = "mix_streams"
    category = "streams"
    raw_ops = (RawOp(name, _empty_mix, is_public=False),)

    def reference(self, normed: Tensor, gates: Tensor, streams: int) -> Tensor:
        return (normed * widened(gates).sigmoid()).unflatten(1, (streams, -1)).mean(1).to(normed.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_mix(*arguments)

    def validate(self, normed: Tensor, gates: Tensor, streams: int) -> None:
        stream_width(self.name, "normed", normed, streams)
        check_tensor(self.name, "gates", gates, normed.shape, normed, floats=True)

    def route(self, card: Card, *arguments: Any) -> Decision:
        require_one_dtype(arguments[:2])
        reason = _plan.streams_unsupported(self._problem(*arguments))
        return to_torch(reason) if reason else _MIX_KERNEL

    def launch(self, decision: Decision, normed: Tensor, gates: Tensor, streams: int) -> Tensor:
        return _mix_streams(with_aligned_rows(normed), with_aligned_rows(gates), streams)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.mix_streams_launch(self._problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        yield random(5, 3 * 264, dtype=dtype), 2 * random(5, 3 * 264, dtype=dtype), 3

    def _problem(self, normed: Tensor, gates: Tensor, streams: int) -> _plan.StreamsProblem:
        width = stream_width(self.name, "normed", normed, streams)
        return _plan.StreamsProblem(normed.dtype, len(normed), streams, width)


STREAM_SILU = register(StreamSilu())
MIX_STREAMS = register(MixStreams())
