"""What a call has generated so far, and the callbacks that see it."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from vllm_rocm._decode.sampling import SamplingError
from vllm_rocm._transformers.generate.snapshot import runs_users_code
from vllm_rocm._transformers.generate.token_choice import Reader, Sampler, StopChecker


def _first(rows: Tensor | list[Tensor], count: int) -> tuple[Tensor, ...]:
    """A view would keep the rows of rejected drafts."""
    return tuple(rows[:count].clone() if isinstance(rows, Tensor) else rows)


class Reply:
    def __init__(
        self, sequences: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, *, has_users_cache: bool
    ) -> None:
        self.sequences = sequences
        self.sampler = Sampler(processors, config.do_sample)
        self.stops = StopChecker(criteria, config._pad_token_tensor, sequences)
        self.reader = Reader(sequences.device)
        self.has_users_streamer = streamer is not None and runs_users_code(streamer)
        # After an interrupt, the user's cache must hold no token that the streamer has not had.
        self.streams_first = self.has_users_streamer or (streamer is not None and has_users_cache)
        self._streamer = streamer
        self._returns_dict = config.return_dict_in_generate
        self._scores: Any = () if self._returns_dict and config.output_scores else None
        self._logits: Any = () if self._returns_dict and config.output_logits else None

    @property
    def is_over(self) -> bool:
        return all(self.stops.is_done)

    def choose(self, logits: Tensor) -> None:
        """Adds a step's tokens, and starts to read them. The copies then don't wait for the next step."""
        logits = logits.to(self.sequences.device, torch.float32, copy=True)
        scores = self.sampler.scores(self.sequences, logits)
        tokens, witness = self.sampler.choose(scores)
        tokens = self.stops.padded(tokens)
        self.add(tokens[None], [scores], [logits])
        done = self.stops.on_device(self.sequences, self._scores) if self.stops.on_device else None
        self.reader.start(tokens, done, witness if self.sampler.samples else None)

    def read(self) -> list[int]:
        """Waits for those tokens, and then checks and streams them."""
        tokens, done, witness = self.reader.finish()
        if witness is not None and not witness.isfinite().all():
            raise SamplingError("can't sample: a sequence's scores hold NaN or infinity, or rule out every token")
        self.stops.check(tokens, self.sequences.shape[1], done)
        self.stream(tokens)
        return tokens.tolist()

    def add(self, tokens: Tensor, scores: Any, logits: Any) -> None:
        """Each argument has an entry for each position. The last two may have more."""
        self.sequences = torch.cat([self.sequences, tokens.T], 1)
        if self._scores is not None:
            self._scores += _first(scores, len(tokens))
        if self._logits is not None:
            self._logits += _first(logits, len(tokens))

    def stream(self, tokens: Tensor) -> None:
        if self._streamer is not None:
            self._streamer.put(tokens.clone())  # A streamer may keep it, and pinned memory is scarce.

    def finished(self, cache: Any) -> Any:
        """What `generate` returns."""
        if self._streamer is not None:
            self._streamer.end()
        if not self._returns_dict:
            return self.sequences
        sequences: Any = self.sequences
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=self._scores, logits=self._logits, cache=cache)
