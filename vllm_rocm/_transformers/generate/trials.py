"""The passes that check drafts. A draft is accepted if it equals the model's own choice, so the text stays the same.

    device   | draft k tokens | the model on k + 1 | choose and accept | advance the recurrent states
    host     | queues all of these, and streams the last pass's tokens  | waits, once, and plans the next pass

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


def kept_tokens(chosen: Tensor, drafted: Tensor, ends: Tensor | None) -> Tensor:
    """How many of the chosen tokens stand: up to the first that differs from its draft, or that ends a sequence.

    Each argument has a row for each position, and a column for each sequence.
    """
    is_last = chosen[:-1] != drafted
    is_last = is_last if ends is None else is_last | ends[:-1]
    return (~is_last.any(1)).cumprod(0).sum(0, keepdim=True) + 1


class _Choices(NamedTuple):
    """The model's own, by position and then by sequence."""

    tokens: Tensor
    scores: Tensor
    logits: Tensor
    are_sound: Tensor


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
            if (drafts := self._sources.draft(plan, reply.sequences, self._choose_draft)) is None:
                return False
            drafts = reply.stops.padded(drafts.T).T
            try:
                logits = run.queue_trial(torch.cat([reply.sequences[:, -1:], drafts], 1))
            except UnsupportedError as error:
                self._sources.stop(str(error))
                return False
            self._passes.watch_rotary()
        self._catch_up()
        choices = self._choose(drafts, logits)
        ends = reply.stops.ends(reply.sequences, choices.tokens)
        most = int(min(run.steps_left, plan.drafts + 1))
        # A rejected token's overflow can reach the earlier ones through attention's zero weights, so none is kept then.
        kept = kept_tokens(choices.tokens, drafts.T, ends).clamp_(max=most) * choices.are_sound
        reply.reader.start(choices.tokens, kept, ends)
        count, tokens = self._read_and_keep(kept, run, plan.drafts)
        if not count:
            self._sources.stop("the scores after a draft were not finite")
            return False
        planner.note_trial(plan, count - 1)
        reply.add(choices.tokens[:count], choices.scores, choices.logits)
        self._sources.note_tokens(list(zip(*tokens.tolist()[:count], strict=True)))
        name = plan.offer.name
        record_all([Route(CHECKED, f"{plan.drafts} from {name}"), *[Route(ACCEPTED, f"from {name}")] * (count - 1)])
        return True

    def _choose_draft(self, earlier: Sequence[Tensor], logits: Tensor) -> Tensor:
        """As the model would choose, if these were its logits."""
        by_position, _ = self._samplers
        if by_position.has_processors:
            missing = self._sources.vocabulary - logits.shape[1]
            logits = torch.nn.functional.pad(logits.float(), (0, missing), value=-torch.inf)
            logits = by_position.scores(torch.cat([self._reply.sequences, *earlier], 1), logits)
        return self._reply.sampler.draft(logits, None if self._noise is None else self._noise[len(earlier)])

    def _choose(self, drafts: Tensor, logits: Tensor) -> _Choices:
        """Chooses after each draft as if it were right."""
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
        return _Choices(tokens, rows.view(logits.shape), logits, witness.isfinite().all())

    def _read_and_keep(self, kept: Tensor, run: FusedSteps, drafts: int) -> tuple[int, Tensor]:
        """Returns how many tokens stand, and the tokens on the host. A user's streamer has a say in the first."""
        reply = self._reply
        if not reply.streams_first:
            with on_our_tensors():
                run.start_keeping(kept)
        if self._noise is not None:
            self._noise.draw_ahead(2 * drafts + 1)  # For the next pass's drafts, while the host has time.
        tokens, most, ends = reply.reader.finish()
        count = 0
        for row in tokens[: int(most)].unbind():
            count += 1
            self._unstreamed.append(row)
            if self._noise is not None:
                self._noise.use(1)
            if not self._stands_after_streaming(run):
                break
        length = reply.sequences.shape[1] + count
        if count and (reply.stops.needs_a_check(length) or (ends is not None and any(ends.tolist()[count - 1]))):
            reply.stops.check(tokens[count - 1], length, None if ends is None else ends[count - 1])
        with on_our_tensors():
            if reply.streams_first:
                run.start_keeping(torch.full_like(kept, count))
            run.keep(count)
        return count, tokens

    def _stands_after_streaming(self, run: FusedSteps) -> bool:
        """A streamer that gets each token at once may draw random numbers, or change the model."""
        if not self._reply.streams_first:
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
