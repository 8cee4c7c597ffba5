"""The passes that check drafts. A draft is accepted if it equals the model's own choice, so the text stays the same.

    device   | draft k tokens | the model on k + 1 | choose k + 1 |             | advance the recurrent states
    host     | queues all of these, and streams the last pass's   | waits, once | queues that, and the next pass

The sequences of a batch keep one length, so a pass gains what all of them accept.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.drafts.noise import NoiseAhead
from vllm_rocm._decode.drafts.planner import Plan, Planner
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import Route, record_all
from vllm_rocm._transformers.generate.drafting.sources import DraftSources
from vllm_rocm._transformers.generate.fused_steps import FusedSteps
from vllm_rocm._transformers.generate.passes import Passes, on_our_tensors
from vllm_rocm._transformers.generate.reply import Reply
from vllm_rocm._transformers.generate.token_choice import Sampler

CHECKED = "drafts_checked"
ACCEPTED = "draft_accepted"


def accepted_drafts(chosen: list[list[int]], drafted: list[list[int]]) -> int:
    """Each list has a row for each position, with a token for each sequence."""
    return next((index for index, row in enumerate(drafted) if row != chosen[index]), len(drafted))


class _Choices(NamedTuple):
    """The model's own, by position and then by sequence."""

    tokens: Tensor
    scores: Tensor
    logits: Tensor


class Trials:
    def __init__(self, reply: Reply, passes: Passes, sources: DraftSources) -> None:
        self._reply = reply
        self._passes = passes
        self._sources = sources
        self._noise: NoiseAhead | None = None
        self._unstreamed: list[Tensor] = []
        self.are_expected = False  # The next step should then not run ahead.

    def run_after(self, tokens: list[int]) -> None:
        """Follows a plain step's tokens with as many trials as pay."""
        self.are_expected = False
        if (planner := self._sources.planner) is None:
            return
        planner.note_step(tokens)
        self._sources.note_tokens([[token] for token in tokens])
        run = self._passes.fused_steps(self._reply.sequences)
        if run is None or (plan := self._plan(run)) is None:
            return
        self.are_expected = run.has_run_ahead
        if self.are_expected:
            return
        self._noise = self._new_noise()
        while plan is not None and self._try(planner, plan, run):
            plan = self._plan(run)
        self._catch_up()

    @functools.cached_property
    def _samplers(self) -> tuple[Sampler, Sampler]:
        return self._reply.sampler.split()

    def _new_noise(self) -> NoiseAhead | None:
        sequences = self._reply.sequences
        shape = len(sequences), self._sources.vocabulary
        return NoiseAhead(shape, sequences.device) if self._reply.sampler.samples else None

    def _plan(self, run: FusedSteps) -> Plan | None:
        planner = self._sources.planner
        if planner is None or self._reply.is_over:
            return None
        return planner.plan(self._reply.stops.is_padded, run.most_drafts)

    def _try(self, planner: Planner, plan: Plan, run: FusedSteps) -> bool:
        """Returns False if the pass was of no use, so that a plain step must follow."""
        reply = self._reply
        with on_our_tensors():
            drafts = reply.stops.padded(plan.drafter.draft(reply.sequences, plan.drafts, self._choose_draft).T).T
            try:
                logits = run.queue_trial(torch.cat([reply.sequences[:, -1:], drafts], 1))
            except UnsupportedError as error:
                self._sources.stop(str(error))
                return False
            self._passes.watch_rotary()
        self._catch_up()
        choices = self._choose(drafts, logits)
        tokens, drafts, witness, done = reply.reader.finish()
        if not witness.isfinite().all():
            # A rejected token's overflow could have reached the earlier ones through attention's zero weights.
            self._sources.stop("the scores after a draft were not finite")
            return False
        rows = tokens.tolist()
        accepted = accepted_drafts(rows, drafts.T.tolist())
        planner.note_trial(plan, accepted)
        count = self._emit(tokens[: int(min(accepted + 1, run.steps_left))], done, run)
        with on_our_tensors():
            run.keep(count)
        reply.add(*(each[:count] for each in choices))
        self._sources.note_tokens(list(zip(*rows[:count], strict=True)))
        name = plan.offer.name
        record_all([Route(CHECKED, f"{plan.drafts} from {name}"), *[Route(ACCEPTED, f"from {name}")] * (count - 1)])
        return True

    def _choose_draft(self, earlier: Sequence[Tensor], logits: Tensor) -> Tensor:
        """As the model would choose, if these were its logits."""
        reply = self._reply
        if self._noise is None and not reply.sampler.has_processors:
            return logits.argmax(1, keepdim=True)
        missing = self._sources.vocabulary - logits.shape[1]
        scores = torch.nn.functional.pad(logits.float(), (0, missing), value=-torch.inf)
        reads_history = self._samplers[0].has_processors and earlier
        history = torch.cat([reply.sequences, *earlier], 1) if reads_history else reply.sequences
        scores = reply.sampler.scores(history, scores)
        return (scores if self._noise is None else scores - self._noise[len(earlier)]).argmax(1, keepdim=True)

    def _choose(self, drafts: Tensor, logits: Tensor) -> _Choices:
        """Chooses after each draft as if it were right, and starts to read the result."""
        reply = self._reply
        by_position, together = self._samplers
        length = reply.sequences.shape[1]
        scores = logits = logits.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
        width = len(logits)
        if by_position.has_processors:
            history = torch.cat([reply.sequences, drafts], 1)
            scores = torch.stack([by_position.scores(history[:, : length + at], logits[at]) for at in range(width)])
        rows = together.scores(reply.sequences, scores.flatten(0, 1))
        noise = None if self._noise is None else torch.cat([self._noise[at] for at in range(width)])
        tokens, witness = together.choose(rows, noise)
        tokens = reply.stops.padded(tokens.view(width, -1))
        done = None
        if criteria := reply.stops.on_device:
            history = torch.cat([reply.sequences, tokens.T], 1)
            done = torch.stack([criteria(history[:, : length + at + 1], None) for at in range(width)])
        reply.reader.start(tokens, drafts, witness, done)
        return _Choices(tokens, rows.view(logits.shape), logits)

    def _emit(self, tokens: Tensor, done: Tensor | None, run: FusedSteps) -> int:
        """Returns how many of these accepted tokens stand. None does after an end or a change that the pass missed."""
        reply = self._reply
        stops = reply.stops
        length = reply.sequences.shape[1]
        done = None if done is None else done[: len(tokens)]
        needs_checks = not stops.ends_none(tokens, length + len(tokens), done)
        was_done = stops.is_done
        for at, row in enumerate(tokens):
            if needs_checks:
                stops.check(row, length + at + 1, None if done is None else done[at])
            self._unstreamed.append(row)
            if self._noise is not None:
                self._noise.use(1)
            if not self._stands_after_streaming(run) or stops.is_done != was_done:
                break
        return at + 1

    def _stands_after_streaming(self, run: FusedSteps) -> bool:
        """A user's streamer gets each token at once, since it may draw random numbers or change the model."""
        if not self._reply.has_users_streamer:
            return True
        self._catch_up()
        self._passes.notice_changes()
        return (self._noise is None or self._noise.is_still_ahead()) and run.steps_left > 0

    def _catch_up(self) -> None:
        """Does what can wait until the device is busy again."""
        if self._noise is not None:
            self._noise.catch_up()
        unstreamed, self._unstreamed = self._unstreamed, []
        for tokens in unstreamed:
            self._reply.stream(tokens)
