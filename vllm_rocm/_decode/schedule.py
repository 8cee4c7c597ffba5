"""A run of steps for one batch. All that depends on the position is worked out ahead, on the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.cache.recurrent import TokenPlaces
from vllm_rocm._decode.cache.tables import block_table, blocks_of, table_width
from vllm_rocm._decode.forward import forward
from vllm_rocm._decode.replay.replayer import QueuedPass, RecordedPass
from vllm_rocm._decode.workspace import Workspace

_SCHEDULED_STEPS = 128

# From `[..., sequences, tokens]` RoPE positions to each rotation's `[sequences, tokens, cosines and sines]` in fp32.
Angles = Callable[[Tensor], Sequence[Tensor]]


class StepSchedule:
    def __init__(
        self, workspace: Workspace, cache: ModelCache, visible: Tensor | None, rope_start: Tensor, angles: Angles,
        steps: int,
    ) -> None:  # fmt: skip
        """`visible` marks the cached positions that are not padding, if any are. There are at most `steps` steps."""
        self._workspace = workspace
        self._cache = cache
        self._visible = visible
        self._rope_start = rope_start
        self._angles = angles
        self._start = cache.length
        self._end = self._start + steps
        self._numbers = torch.arange(cache.sequences + 1, dtype=torch.int32, device=cache.device)
        self._schedule: list[Tensor] = []  # The coming steps' rows, last first.
        self._bound_until = 0  # From this position on, the steps need more room or a wider table.
        self._batch: Batch
        self._inputs: list[Tensor] = []
        self._recorded: RecordedPass | None = None
        self.is_starting = False  # While this is set, nobody can tell whether a step has advanced the recurrent states.

    def prepare(self) -> None:
        """Does what the next step needs before its tokens are known."""
        position = self._cache.length
        if position >= self._bound_until:
            self._release_buffers()
            self._bound_until = min(self._cache.reserve(position + 1, 1), table_width(position + 1))
            self._bind(self._plan_ahead(position))
        elif not self._schedule:
            self._plan_ahead(position)
        if self._recorded is None:
            self._recorded = self._workspace.steps.recorded(self._signature, self._inputs)

    def queue(self, x: Tensor) -> QueuedPass:
        """Starts the step of these embeddings. Its logits hold until the next one is queued."""
        self.prepare()
        self._row.copy_(self._schedule[-1])
        self._batch.x.copy_(x)
        if self._recorded is None:
            with self._cache.restored_on_failure(1):
                queued = self._workspace.steps.run(self._signature, self._logits, self._inputs)
            self.is_starting = True
            return queued
        self.is_starting = True
        return self._recorded.start()

    def commit(self) -> None:
        """Counts the step that was queued."""
        if any(layer.records_past for layer in self._cache.recurrent):
            numbers = torch.arange(self._cache.sequences, device="cpu")
            self._cache.keep_logs(
                self._batch.caches, TokenPlaces(numbers, torch.full_like(numbers, self._cache.length))
            )
        self._cache.commit(1)
        self.is_starting = False
        self._schedule.pop()
        if self._recorded is not None:
            self._recorded.make_graph_if_due()

    def _release_buffers(self) -> None:
        """A layer that grows can free its old buffers only if nothing else holds them."""
        if self._inputs:
            self._batch = self._batch._replace(caches=())
            self._inputs = []

    def _logits(self) -> Tensor:
        decoder = self._workspace.decoder
        return decoder.logits(forward(decoder, self._batch))

    def _plan_ahead(self, position: int) -> list[int]:
        """A step's row has the lengths, the slots for each table and the angles. Returns their widths in words."""
        cache = self._cache
        end = min(position + _SCHEDULED_STEPS, self._bound_until, self._end)
        positions = torch.arange(position, end, dtype=torch.int32, device=cache.device).expand(cache.sequences, -1)
        done = positions - self._start
        lengths = positions + 1 if self._visible is None else self._visible.sum(1, keepdim=True).int() + done + 1
        slots = (
            blocks_of(positions, self._numbers[:-1, None], cache.sequences, wraps_at) for wraps_at in cache.wraps()
        )
        angles = (one.view(torch.int32) for one in self._angles(self._rope_start + done))
        columns = [column.transpose(0, 1).flatten(1) for column in (lengths, *slots, *angles)]
        self._schedule = list(reversed(torch.cat(columns, 1).unbind()))
        return [column.shape[1] for column in columns]

    def _bind(self, widths: list[int]) -> None:
        workspace = self._workspace
        cache = self._cache
        self._row = workspace.kept("row", sum(widths))
        lengths, *rest = self._row.split(widths)
        width = table_width(cache.length + 1)
        indices = {}
        for index, wraps_at in enumerate(cache.wraps()):
            table = block_table(self._visible, self._numbers[:-1], width, wraps_at)
            indices[wraps_at] = workspace.kept(("table", index), *table.shape).copy_(table), rest.pop(0)
        angles = [one.view(torch.float32).view(cache.sequences, -1) for one in rest]
        norm_weight = workspace.decoder.last_norm.weight
        x = workspace.kept("x", cache.sequences, len(norm_weight), dtype=norm_weight.dtype)
        starts = workspace.kept("starts", cache.sequences + 1).copy_(self._numbers)
        operands = cache.operands(indices, cache.sequences)
        self._batch = Batch(x, starts, lengths, starts[:-1], workspace.counters, angles, operands, is_step=True)
        self._inputs = self._batch.tensors()
        self._signature = self._batch.signature(self._inputs)
        self._recorded = None
