"""A run of steps for one batch. It makes room in the cache, and counts the tokens that are kept."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.cache.recurrent import TokenPlaces
from vllm_rocm._decode.cache.tables import block_table, blocks_of, table_width
from vllm_rocm._decode.embedding import Embedder
from vllm_rocm._decode.replay.replayer import QueuedPass
from vllm_rocm._decode.step import BoundStep, StepKind
from vllm_rocm._decode.trial_commit import TrialCommit
from vllm_rocm._decode.workspace import Workspace
from vllm_rocm._runtime.trace import Route

PLAIN = StepKind()
_SCHEDULED_POSITIONS = 128

# From `[..., sequences, tokens]` RoPE positions to each rotation's `[sequences, tokens, cosines and sines]` in fp32.
Angles = Callable[[Tensor], Sequence[Tensor]]


class StepSchedule:
    def __init__(
        self, workspace: Workspace, cache: ModelCache, visible: Tensor | None, rope_start: Tensor, angles: Angles,
        embedder: Embedder, positions: int,
    ) -> None:  # fmt: skip
        """`visible` marks the cached positions that are not padding, if any are. No step goes beyond `positions`."""
        self._workspace = workspace
        self._cache = cache
        self._visible = visible
        self._rope_start = rope_start
        self._angles = angles
        self._embedder = embedder
        cache.note_padding(visible)
        self._start = cache.length
        self._end = self._start + positions
        self._numbers = torch.arange(cache.sequences, dtype=torch.int32, device=cache.device)
        self._bound_until = 0  # From this position on, the steps need more room or a wider table.
        self._tables: dict[int | None, Tensor] = {}
        self._planned: tuple[int, Sequence[Tensor]] = 0, ()
        self._steps: dict[StepKind, BoundStep] = {}
        self._commits: dict[int, TrialCommit] = {}
        self._last: tuple[StepKind, Sequence[Tensor]]  # The step that was queued, and its results.
        self.is_starting = False  # While this is set, nobody can tell whether a step has advanced the recurrent states.

    def prepare(self, kind: StepKind = PLAIN) -> bool:
        """Does what the next step needs before its tokens are known. Returns whether that step is recorded."""
        return self.bound(kind).prepare(self._cache.length, self._plan_ahead)

    def bound(self, kind: StepKind = PLAIN) -> BoundStep:
        position = self._cache.length
        if position + kind.width > self._bound_until:
            self._make_room(position + kind.width, kind.width)
        if kind not in self._steps:
            self._steps[kind] = BoundStep(self._workspace, self._cache, kind, self._tables, self._plan_ahead)
        return self._steps[kind]

    def queue(self, tokens: Tensor, kind: StepKind = PLAIN, hidden: Tensor | None = None) -> QueuedPass:
        """Starts the step of `[sequences, width]` tokens. Its results hold until the next is queued."""
        is_recorded = self.prepare(kind)
        step = self._steps[kind]
        step.set_inputs(self._cache.length, tokens, self._embedder, hidden)
        if kind.is_trial:
            self._cache.note_writes(self._cache.length + kind.width)
            queued = step.start()
            step.repeated.make_graph_if_due()
        else:
            queued = self._advancing(step.start, kind.width, is_recorded)
        self._last = kind, queued.results
        return queued

    def commit(self) -> None:
        """Counts the step that was queued."""
        kind, _ = self._last
        step = self._steps[kind]
        if any(layer.records_past for layer in self._cache.recurrent):
            numbers = torch.arange(self._cache.sequences, device="cpu")
            self._cache.keep_logs(step.batch.caches, TokenPlaces(numbers, torch.full_like(numbers, self._cache.length)))
        self.keep(kind.width)
        step.repeated.make_graph_if_due()

    def advance_states(self, count: Tensor) -> list[Route]:
        """After a trial, by so many of its tokens. `count` is on the device. Returns the calls that this takes."""
        if not self._cache.recurrent:
            return []
        kind, results = self._last
        commit = self._commits.get(kind.width)
        if commit is None or not commit.reads(results):
            commit = self._commits[kind.width] = TrialCommit(self._workspace, self._cache, kind.width, results)
        _, calls = self._advancing(lambda: commit.start(count), kind.width, commit.repeated.record())
        self._steps[kind].keep_tokens(count)
        commit.repeated.make_graph_if_due()
        return calls

    def keep(self, count: int) -> None:
        """Counts so many tokens, which the recurrent states hold already. After a trial, `advance_states` is first."""
        self._cache.commit(count)
        self.is_starting = False

    def _advancing(self, start: Callable[[], QueuedPass], width: int, is_recorded: bool) -> QueuedPass:
        self.is_starting = is_recorded
        with contextlib.nullcontext() if is_recorded else self._cache.restored_on_failure(width):
            queued = start()
        self.is_starting = True
        return queued

    def _make_room(self, end: int, width: int) -> None:
        self._steps.clear()  # A layer that grows can free its old buffers only if nothing else holds them.
        self._planned = 0, ()
        self._bound_until = min(self._cache.reserve(end, width), table_width(end))
        self._tables = {}
        for index, wraps_at in enumerate(self._cache.wraps()):
            table = block_table(self._visible, self._numbers, table_width(end), wraps_at)
            self._tables[wraps_at] = self._workspace.kept(("table", index), *table.shape).copy_(table)

    def _plan_ahead(self, position: int) -> Sequence[Tensor]:
        """Steps of different widths take turns, so they share a plan until half of it has passed."""
        first, planned = self._planned
        if not planned or not 0 <= position - first < _SCHEDULED_POSITIONS // 2:
            first, planned = self._planned = position, self._plan(position)
        return [one[:, position - first :] for one in planned]

    def _plan(self, position: int) -> Sequence[Tensor]:
        cache = self._cache
        end = min(position + _SCHEDULED_POSITIONS, self._bound_until, self._end)
        positions = torch.arange(position, end, dtype=torch.int32, device=cache.device).expand(cache.sequences, -1)
        done = positions - self._start
        lengths = positions + 1 if self._visible is None else self._visible.sum(1, keepdim=True).int() + done + 1
        slots = (blocks_of(positions, self._numbers[:, None], cache.sequences, at) for at in self._tables)
        angles = (one.view(torch.int32) for one in self._angles(self._rope_start + done))
        return [*(one[..., None] for one in (lengths, *slots)), *angles]
