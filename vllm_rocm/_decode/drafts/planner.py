"""Chooses each pass's source and its number of drafts, from this call's acceptance so far.

If each draft is accepted with probability a, given those before it, k drafts give 1 + a + ... + a^k tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_rocm import _plan
from vllm_rocm._decode.drafts.costs import Costs
from vllm_rocm._decode.drafts.drafter import Drafter, Offer

# Each number of drafts needs launches of its own, which take a few tokens' time to record. So there are few, and a new
# one must promise clearly more than one in use.
_COUNTS = (1, 2, 3, 5)
_NEW_COUNT_GAIN = 1.08

_PRIOR_WEIGHT = 3.0
_MEMORY = 0.93  # What a trial's outcome weighs after the next.

# A source that loses is tried again after so many tokens, and each time after twice as many.
_FIRST_PAUSE = 32
_LONGEST_PAUSE = 256


class Plan(NamedTuple):
    drafter: Drafter
    offer: Offer
    drafts: int


@dataclass
class _Record:
    accepted: float
    judged: float
    last_count: int = 0
    idle: int = 0  # The tokens since the last outcome.
    pause: int = _FIRST_PAUSE

    def add(self, accepted: int, judged: int) -> None:
        self.accepted = _MEMORY * self.accepted + accepted
        self.judged = _MEMORY * self.judged + judged
        self.idle = 0

    def tokens(self, drafts: int) -> float:
        acceptance = self.accepted / self.judged
        return sum(acceptance**index for index in range(drafts + 1))


class Planner:
    def __init__(self, drafters: Sequence[Drafter], costs: Costs, sequences: int, *, is_constant: bool) -> None:
        """With `is_constant`, it takes as many drafts as are offered, from the first source that has any."""
        self._drafters = drafters
        self._costs = costs
        self._sequences = sequences
        self._is_constant = is_constant
        self._records: dict[str, _Record] = {}
        self._used_counts: set[int] = set()
        self._guesses: list[tuple[_Record, Sequence[int | None]]] = []

    def plan(self, is_padded: Sequence[bool], most: int) -> Plan | None:
        """None means that a plain step is best."""
        most = min(most, _plan.MAX_SKINNY_TOKENS // self._sequences - 1)
        self._guesses = []
        best = None
        best_gain = 1.0
        for drafter in self._drafters:
            if most < 1 or (offer := drafter.offer(is_padded)) is None:
                continue
            limit = min(most, offer.most)
            record = self._records.setdefault(offer.name, _Record(_PRIOR_WEIGHT * offer.prior, _PRIOR_WEIGHT))
            if self._is_constant:
                return Plan(drafter, offer, limit)
            counts = [*(count for count in _COUNTS if count < limit), limit]
            gains = {count: self._gain(offer, record, count) for count in counts}
            count = max(counts, key=lambda each: gains[each] * (_NEW_COUNT_GAIN if each in self._used_counts else 1))
            if (guess := drafter.guess()) is not None:
                self._guesses.append((record, guess))
            elif best is None and gains[count] <= 1 and (not record.last_count or record.idle >= record.pause):
                best = Plan(drafter, offer, min(record.last_count or count, limit))
            if gains[count] > best_gain:
                best = Plan(drafter, offer, count)
                best_gain = gains[count]
        return best

    def note_step(self, tokens: Sequence[int]) -> None:
        for record in self._records.values():
            record.idle += 1
        for record, guess in self._guesses:
            record.add(all(one in (None, token) for one, token in zip(guess, tokens, strict=True)), 1)
        self._guesses = []

    def note_trial(self, plan: Plan, accepted: int) -> None:
        record = self._records[plan.offer.name]
        if record.idle >= record.pause:
            record.pause = min(2 * record.pause, _LONGEST_PAUSE) if accepted < plan.drafts else _FIRST_PAUSE
        record.add(accepted, min(accepted + 1, plan.drafts))
        record.last_count = plan.drafts
        self._used_counts.add(plan.drafts)
        self._guesses = []

    def _gain(self, offer: Offer, record: _Record, count: int) -> float:
        return record.tokens(count) / (self._costs.of_a_trial(self._sequences, count) + count * offer.cost)
