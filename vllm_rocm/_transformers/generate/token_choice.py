"""Chooses each step's tokens and decides when to stop, as transformers does, with fewer launches and one wait."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from vllm_rocm._decode.sampling import SamplingError, best_of, draw, keep_top
from vllm_rocm._transformers.layers.stock_code import is_stock

# These read only the length and the last token, so they can run on the host, where they launch nothing.
_HOST_CRITERIA = (generation.MaxLengthCriteria, generation.MaxTimeCriteria, generation.EosTokenCriteria)


def _is_plain(processor: Any, kind: Any) -> bool:
    return type(processor) is kind and processor.filter_value == -math.inf and is_stock(kind.__call__)


class Sampler:
    def __init__(self, processors: Any, samples: bool) -> None:
        self._samples = samples
        self._before = generation.LogitsProcessorList(processors)
        self._after = generation.LogitsProcessorList()
        self._top: tuple[int | None, float, int] | None = None
        at = next((i for i, one in enumerate(processors) if _is_plain(one, generation.TopPLogitsWarper)), None)
        if at is None:
            return
        # One sort serves top-p and the top-k before it.
        has_top_k = at > 0 and _is_plain(processors[at - 1], generation.TopKLogitsWarper)
        top_p = processors[at]
        self._top = processors[at - 1].top_k if has_top_k else None, top_p.top_p, top_p.min_tokens_to_keep
        self._before = generation.LogitsProcessorList(processors[: at - has_top_k])
        self._after = generation.LogitsProcessorList(processors[at + 1 :])

    def scores(self, sequences: Any, logits: Any) -> Tensor:
        scores: Any = self._before(sequences, logits)
        if self._top is not None:
            scores = keep_top(scores, *self._top)
        return self._after(sequences, scores)

    def choose(self, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens, and after a draw the values that must be finite."""
        return draw(scores) if self._samples else (best_of(scores)[0], None)


class StopChecker:
    def __init__(self, criteria: Any, pad_token: Tensor | None, sequences: Tensor) -> None:
        self._on_host = generation.StoppingCriteriaList(one for one in criteria if type(one) in _HOST_CRITERIA)
        self._on_device = generation.StoppingCriteriaList(one for one in criteria if type(one) not in _HOST_CRITERIA)
        self._device = sequences.device
        pads = pad_token is not None and any(hasattr(one, "eos_token_id") for one in criteria)
        self._pad_token = pad_token.to(self._device) if pads and pad_token is not None else None
        # On the steps' own stream, each copy would hold the next step up.
        self._stream = torch.cuda.Stream(self._device) if sequences.is_cuda else None
        self._done = torch.zeros(len(sequences), dtype=torch.bool, device="cpu")
        self._sources: tuple[Tensor | None, ...] = ()  # Their memory must not be reused before they are read.
        self._copies: list[Any] = []
        self._length = 0

    @property
    def all_done(self) -> bool:
        return bool(self._done.all())

    def padded(self, tokens: Tensor) -> Tensor:
        if self._pad_token is None or not self._done.any():
            return tokens
        return torch.where(self._done.to(self._device, non_blocking=True), self._pad_token, tokens)

    def start_reading(self, sequences: Any, tokens: Tensor, scores: Any, witness: Tensor | None) -> None:
        """This comes before the next step is queued, so that the copies don't wait for it."""
        done = self._on_device(sequences, scores) if self._on_device else None
        self._sources = tokens, done, witness
        self._length = sequences.shape[1]
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with self._stream or contextlib.nullcontext():
            self._copies = [None if one is None else one.to("cpu", non_blocking=True) for one in self._sources]

    def finish_reading(self) -> Tensor:
        """Returns the step's tokens."""
        if self._stream is not None:
            self._stream.synchronize()
        tokens, done, witness = self._copies
        if witness is not None and not witness.isfinite().all():
            raise SamplingError("can't sample: a sequence's scores hold NaN or infinity, or rule out every token")
        self._done = self._done | self._on_host(tokens[:, None].expand(-1, self._length), None)
        if done is not None:
            self._done |= done
        return tokens.clone()  # A streamer may keep it, and pinned memory is scarce.
