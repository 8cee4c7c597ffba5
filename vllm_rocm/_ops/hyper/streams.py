"""Injects a branch into the streams, and norms each stream by itself."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import with_adjacent_elements, with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.errors import ArgumentError
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("stream_norm", "one launch for the injection and the norm of each stream"))
_stream_norm = PRIVATE.stream_norm.default


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def injected(x: Any, branch: Any, logits: Tensor | None, streams: int) -> Tensor:
    """The streams after the injection, in torch."""
    if x is None:
        return branch.repeat(1, streams)
    if branch is None:
        return x.clone()
    weights = 1.0 if logits is None else 2 * torch.sigmoid(widened(logits)[:, :, None] / streams)
    return (x.unflatten(1, (streams, -1)) + weights * widened(branch)[:, None]).flatten(1).to(x.dtype)


def normed_by_stream(x: Tensor, weight: Tensor, streams: int, eps: float, offset: float) -> Tensor:
    """In torch, as `[tokens, streams, width]`, and not rounded."""
    rows = widened(x).unflatten(1, (streams, -1))
    factors = widened(weight).view(-1, rows.shape[2]) + offset
    return rows * torch.rsqrt(rows.square().mean(2, keepdim=True) + eps) * factors


def stream_width(op: str, name: str, rows: Tensor, streams: int) -> int:
    """That of one stream, where `rows` holds so many."""
    if streams < 1 or rows.dim() != 2 or rows.shape[1] < 1 or rows.shape[1] % streams:
        expected = f"[tokens, a positive multiple of {streams} streams]"
        raise ArgumentError(f"{op}: {name} has shape {list(rows.shape)}; expected {expected}")
    return rows.shape[1] // streams


def check_norm_weight(op: str, name: str, weight: Tensor, like: Tensor, streams: int, width: int) -> None:
    check_tensor(op, name, weight, (width if weight.shape == (width,) else streams * width,), like, floats=True)


def why_dtypes_differ(tensors: Sequence[Tensor | None]) -> str | None:
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    return "the streams and the other tensors differ in dtype" if len(dtypes) > 1 else None


def aligned(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None else with_aligned_rows(tensor)


def kernel_source(x: Tensor | None, branch: Tensor | None, logits: Tensor | None) -> Arguments:
    return aligned(x), aligned(branch), logits if logits is None else with_adjacent_elements(logits)


class InjectingOp(Op):
    """An op whose first arguments are `x`, `branch` and `logits`.

    `x` is `[tokens, streams * width]`, and `branch` is `[tokens, width]`. Stream s gets the branch times
    `2 * sigmoid(logits[:, s] / streams)`, or times one without `logits`. Without `x`, each stream is the branch.
    """

    category = "streams"

    def __init__(self) -> None:
        super().__init__()
        # A call's card is that of its first tensor, and `x` may be absent.
        tensors_of: Any = self._tensors_of
        self._tensors_of: Any = lambda arguments: tensors_of(arguments)[arguments[0] is None :]

    def source_of(self, x: Tensor | None, branch: Tensor | None, streams: int) -> tuple[Tensor, int]:
        """A tensor with the tokens' count, dtype and device, and the width of a stream."""
        if x is not None:
            return x, stream_width(self.name, "x", x, streams)
        if branch is None:
            raise ArgumentError(f"{self.name}: got neither x nor a branch; expected at least one")
        return branch, stream_width(self.name, "branch", branch, min(streams, 1))

    def streams_problem(self, x: Tensor | None, branch: Tensor | None, streams: int) -> _plan.StreamsProblem:
        like, width = self.source_of(x, branch, streams)
        return _plan.StreamsProblem(like.dtype, len(like), streams, width)

    def validate(self, x: Tensor | None, branch: Tensor | None, logits: Tensor | None, *rest: Any) -> None:
        weight, streams, *_ = rest
        like, width = self.source_of(x, branch, streams)
        if branch is not None:
            check_tensor(self.name, "branch", branch, (like.shape[0], width), like, floats=True)
        if logits is not None:
            if x is None or branch is None:
                raise ArgumentError(f"{self.name}: got logits without x or without a branch; expected both")
            check_tensor(self.name, "logits", logits, (like.shape[0], streams), like, floats=True)
        if weight is not None:
            check_norm_weight(self.name, "the norm's weight", weight, like, streams, width)


def _empty_results(x: Any, branch: Any, _: Any, weight: Any, streams: int, *__: Any) -> tuple[Tensor, Tensor]:
    like, columns = (branch, streams * branch.shape[1]) if x is None else (x, x.shape[1])
    new, normed = (like.new_empty(like.shape[0], 0 if cause is None else columns) for cause in (branch, weight))
    return new, normed


class NormByStream(InjectingOp):
    """Returns the new streams and their norms. Without a branch or a weight, that result has no columns.

    The norm multiplies by `weight + offset`. The weight is as wide as all the streams, or as one.
    """

    name = "stream_norm"
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, x: Tensor | None, branch: Tensor | None, logits: Tensor | None, weight: Tensor | None, streams: int,
        eps: float, offset: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        new = injected(x, branch, logits, streams)
        nothing = new.new_empty(len(new), 0)
        normed = nothing if weight is None else normed_by_stream(new, weight, streams, eps, offset).flatten(1)
        return nothing.clone() if branch is None else new, normed.to(new.dtype)

    def fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return _empty_results(*arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        x, branch, _, _, streams, *_ = arguments
        reason = why_dtypes_differ(arguments[:4]) or _plan.streams_unsupported(self.streams_problem(x, branch, streams))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, branch, logits, weight, *settings = arguments
        return _stream_norm(*kernel_source(x, branch, logits), aligned(weight), *settings)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        x, branch, _, _, streams, *_ = arguments
        return [_plan.stream_norm_launch(card.arch, self.streams_problem(x, branch, streams))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """Both halves, the norm alone with a shared weight, the injection alone, and streams that start as a branch."""
        x, branch, logits = (random(3, columns, dtype=dtype) for columns in (3 * 520, 520, 3))
        weight = random(3 * 520, dtype=dtype)
        yield x, branch, logits, weight, 3, 1e-6, 1.0
        yield x, None, None, random(520, dtype=dtype), 3, 1e-6, 0.0
        yield x, branch, None, None, 3, 0.0, 0.0
        yield None, branch, None, weight, 3, 1e-6, 1.0


STREAM_NORM = register(NormByStream())
