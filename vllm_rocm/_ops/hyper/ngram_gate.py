"""The gate of the n-gram layer, which decides how much of a token's value each stream gets."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.hyper.streams import check_norm_weight, normed_by_stream, stream_width, why_dtypes_differ
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("ngram_gate", "one launch for the gate and its three norms"))
_ngram_gate = PRIVATE.ngram_gate.default


def _empty_results(key: Tensor, value: Tensor, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


class NGramGate(Op):
    """Returns each stream's part of `value`, and the norm of that, which is the convolution's input.

    `key` and the streams `x` are `[tokens, streams * width]`, and `value` is `[tokens, width]`. With a the dot product
    of their norms over the root of the width, a stream's part is `sigmoid(sign(a) * sqrt(max(|a|, 1e-6)))`.
    """

    name = "ngram_gate"
    category = "streams"
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, key: Tensor, value: Tensor, x: Tensor, key_weight: Tensor, query_weight: Tensor, conv_weight: Tensor,
        eps: float, offset: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        settings = x.shape[1] // value.shape[1], eps, offset
        products = normed_by_stream(key, key_weight, *settings) * normed_by_stream(x, query_weight, *settings)
        scores = products.sum(2, keepdim=True) / math.sqrt(value.shape[1])
        gates = torch.sigmoid(scores.sign() * scores.abs().clamp(min=1e-6).sqrt())
        gated = (gates * value[:, None]).flatten(1).to(x.dtype)
        return gated, normed_by_stream(gated, conv_weight, *settings).flatten(1).to(x.dtype)

    def fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return _empty_results(*arguments)

    def validate(self, key: Tensor, value: Tensor, x: Tensor, *rest: Any) -> None:
        streams, width = self._sizes(value, x)
        check_tensor(self.name, "x", x, (value.shape[0], streams * width), value, floats=True)
        check_tensor(self.name, "key", key, x.shape, x, floats=True)
        for name, weight in zip(self.argument_names[3:6], rest, strict=False):
            check_norm_weight(self.name, name, weight, x, streams, width)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = why_dtypes_differ(arguments[:6]) or _plan.streams_unsupported(self._problem(*arguments))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, eps, offset = arguments
        return _ngram_gate(*map(with_aligned_rows, tensors), eps, offset)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.ngram_gate_launch(card.arch, self._problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for streams, width in ((3, 520), (2, 24)):
            tokens = (random(3, count * width, dtype=dtype) for count in (streams, 1, streams))
            yield *tokens, *(random(streams * width, dtype=dtype) / 4 for _ in range(3)), 1e-6, 1.0

    def _sizes(self, value: Tensor, x: Tensor) -> tuple[int, int]:
        width = stream_width(self.name, "value", value, 1)
        return max(stream_width(self.name, "x", x, 1) // width, 1), width

    def _problem(self, key: Tensor, value: Tensor, x: Tensor, *_: Any) -> _plan.StreamsProblem:
        return _plan.StreamsProblem(x.dtype, len(x), *self._sizes(value, x))


NGRAM_GATE = register(NGramGate())
