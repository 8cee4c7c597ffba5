"""Chooses each step's tokens and decides when to stop, as transformers does, with fewer launches and one wait."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from vllm_rocm._decode.sampling import best_of, draw, keep_top, quick_draw
from vllm_rocm._transformers.generate.snapshot import runs_users_code
from vllm_rocm._transformers.layers.stock_code import is_stock

# These read only the length and the last token, so they can run on the host, where they launch nothing.
_HOST_CRITERIA = (generation.MaxLengthCriteria, generation.MaxTimeCriteria, generation.EosTokenCriteria)

# A drafted token may be shown to these, since they keep nothing of a call and raise at no NaN. The first kind reads
# only the scores.
_ROW_PROCESSORS = (
    generation.TemperatureLogitsWarper, generation.TopKLogitsWarper, generation.TopPLogitsWarper,
    generation.MinPLogitsWarper, generation.TypicalLogitsWarper, generation.EpsilonLogitsWarper,
    generation.LogitNormalization, generation.InfNanRemoveLogitsProcessor, generation.SuppressTokensLogitsProcessor,
)  # fmt: skip
_HISTORY_PROCESSORS = (
    generation.RepetitionPenaltyLogitsProcessor, generation.NoRepeatNGramLogitsProcessor,
    generation.EncoderRepetitionPenaltyLogitsProcessor, generation.EncoderNoRepeatNGramLogitsProcessor,
    generation.SequenceBiasLogitsProcessor, generation.NoBadWordsLogitsProcessor, generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor, generation.ForcedBOSTokenLogitsProcessor,
    generation.ForcedEOSTokenLogitsProcessor, generation.ExponentialDecayLengthPenalty,
    generation.SuppressTokensAtBeginLogitsProcessor,
)  # fmt: skip


def why_drafts_would_show(processors: Any, criteria: Any) -> str | None:
    """Names a processor or a criterion that must never see a rejected token."""
    known = *_ROW_PROCESSORS, *_HISTORY_PROCESSORS, *_HOST_CRITERIA, generation.StopStringCriteria
    for role, callbacks in (("logits processor", processors), ("stopping criterion", criteria)):
        for one in callbacks:
            if type(one) not in known or runs_users_code(one):
                return f"the {role} {getattr(one, '__name__', type(one).__name__)} would see rejected tokens"
    return None


def _is_plain(processor: Any, kind: Any) -> bool:
    return type(processor) is kind and processor.filter_value == -math.inf and is_stock(kind.__call__)


class Sampler:
    def __init__(self, processors: Any, samples: bool) -> None:
        self.samples = samples
        self.has_processors = bool(processors)
        self._processors = processors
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

    def split(self) -> tuple["Sampler", "Sampler"]:
        """The processors that must take a position at a time, and the later ones, which can take several as a batch."""
        kinds = list(map(type, self._processors))
        at = max((index + 1 for index, kind in enumerate(kinds) if kind not in _ROW_PROCESSORS), default=0)
        return Sampler(self._processors[:at], self.samples), Sampler(self._processors[at:], self.samples)

    def draft(self, logits: Tensor, noise: Tensor | None) -> Tensor:
        """`[sequences, 1]` tokens that `choose` would most likely give. It follows only the commonest processors."""
        return logits.argmax(1, keepdim=True) if noise is None else quick_draw(logits, noise, *self._shape_of_draws)

    @functools.cached_property
    def _shape_of_draws(self) -> tuple[float, int | None, float | None]:
        def setting(kind: Any, name: str) -> Any:
            return next((getattr(one, name) for one in self._processors if type(one) is kind), None)

        temperature = setting(generation.TemperatureLogitsWarper, "temperature") or 1.0
        return temperature, setting(generation.TopKLogitsWarper, "top_k"), setting(generation.TopPLogitsWarper, "top_p")

    def choose(self, scores: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The tokens, and values that are finite if the scores were sound."""
        return draw(scores, noise) if self.samples else best_of(scores)


class Reader:
    """Copies small tensors to the host. On the steps' own stream, each copy would hold the next step up."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._sources: tuple[Tensor | None, ...] = ()  # Their memory must not be reused before they are read.
        self._copies: list[Any] = []

    def start(self, *tensors: Tensor | None) -> None:
        self._sources = tensors
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with self._stream or contextlib.nullcontext():
            self._copies = [None if one is None else one.to("cpu", non_blocking=True) for one in tensors]

    def finish(self) -> list[Any]:
        if self._stream is not None:
            self._stream.synchronize()
        return self._copies


class StopChecker:
    def __init__(self, criteria: Any, pad_token: Tensor | None, sequences: Tensor) -> None:
        self._on_host = generation.StoppingCriteriaList(one for one in criteria if type(one) in _HOST_CRITERIA)
        self.on_device = generation.StoppingCriteriaList(one for one in criteria if type(one) not in _HOST_CRITERIA)
        self._device = sequences.device
        pads = pad_token is not None and any(hasattr(one, "eos_token_id") for one in criteria)
        self._pad_token = pad_token.to(self._device) if pads and pad_token is not None else None
        self._done = torch.zeros(len(sequences), dtype=torch.bool, device="cpu")
        self.is_done = [False] * len(sequences)

    @property
    def is_padded(self) -> list[bool]:
        """Without a pad token, a sequence that has ended goes on beside the others."""
        return self.is_done if self._pad_token is not None else [False] * len(self.is_done)

    def padded(self, tokens: Tensor) -> Tensor:
        """The last axis of `tokens` is that of the sequences."""
        if self._pad_token is None or not any(self.is_done):
            return tokens
        return torch.where(self._done.to(self._device, non_blocking=True), self._pad_token, tokens)

    def ends(self, sequences: Tensor, tokens: Tensor) -> Tensor | None:
        """Marks those of the following `[positions, sequences]` tokens that end a sequence. None means none can."""
        ends = None if self._end_tokens is None else (tokens[..., None] == self._end_tokens).any(2)
        if self.on_device:
            history: Any = torch.cat([sequences, tokens.T], 1)
            lengths = range(sequences.shape[1] + 1, history.shape[1] + 1)
            others = torch.stack([self.on_device(history[:, :length], None) for length in lengths])
            ends = others if ends is None else ends | others
        if ends is not None and any(self.is_done):
            ends = ends & ~self._done.to(self._device, non_blocking=True)
        return ends

    @functools.cached_property
    def _end_tokens(self) -> Tensor | None:
        lists = [one.eos_token_id.to(self._device).flatten() for one in self._on_host if hasattr(one, "eos_token_id")]
        return torch.cat(lists) if lists else None

    def needs_a_check(self, length: int) -> bool:
        """Whether a sequence of this length may be over, though `ends` has not said so."""
        limits = (one for one in self._on_host if type(one) is not generation.EosTokenCriteria)
        return any(length >= getattr(one, "max_length", 0) for one in limits)

    def check(self, tokens: Tensor, length: int, done: Tensor | None) -> None:
        """All is on the host. The sequences have this length with their new tokens, and `done` is from `on_device`."""
        self._done = self._done | self._on_host(tokens[:, None].expand(-1, length), None)
        if done is not None:
            self._done |= done
        self.is_done = self._done.tolist()
