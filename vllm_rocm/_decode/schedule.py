"""A run of steps for one batch. All that depends on the position is worked out ahead, on the device."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_rocm._decode.batch import LayerCache, PagedCache, StepInputs
from vllm_rocm._decode.cache.paged import blocks_of
from vllm_rocm._decode.forward import Decoder, forward
from vllm_rocm._decode.replay import QueuedStep
from vllm_rocm._decode.workspace import Workspace

_SCHEDULED_STEPS = 128

# From `[..., sequences, steps]` RoPE positions to each rotation's `[sequences, steps, cosines and sines]` in fp32.
Angles = Callable[[Tensor], Sequence[Tensor]]


class StepSchedule:
    def __init__(
        self, decoder: Decoder, workspace: Workspace, visible: Tensor, rope_start: Tensor, angles: Angles, steps: int
    ) -> None:
        """`visible` marks the cached positions that are not padding. The run makes at most `steps` steps."""
        self._decoder = decoder
        self._workspace = workspace
        self._visible = visible
        self._rope_start = rope_start
        self._angles = angles
        self._start = visible.shape[1]
        self._end = self._start + steps
        self._position = self._start
        self._schedule: list[Tensor] = []  # The coming steps' rows, last first.

    def queue(self, x: Tensor) -> QueuedStep:
        """Starts the step of these embeddings. Its logits hold until the next step is queued."""
        workspace = self._workspace
        if not self._schedule:
            self._plan_ahead(x)
        assert workspace.inputs is not None
        workspace.schedule_row.copy_(self._schedule.pop())
        workspace.inputs.x.copy_(x)
        self._position += 1
        return workspace.replayer.run(functools.partial(forward, self._decoder, workspace.inputs))

    def _plan_ahead(self, x: Tensor) -> None:
        workspace = self._workspace
        workspace.grow(self._position + 1)
        for kv_buffers in workspace.kv_buffers:
            for kv in kv_buffers:
                kv.reserve(workspace.positions)
        sizes = sorted({len(kv_buffers[0].data) for kv_buffers in workspace.kv_buffers if kv_buffers})
        end = min(self._position + _SCHEDULED_STEPS, workspace.positions, self._end)
        columns = self._columns(torch.arange(self._position, end, device=x.device).expand(len(x), -1), sizes)
        widths = [column[0].numel() for column in columns]
        is_new = workspace.inputs is None or len(workspace.schedule_row) != sum(widths)
        if is_new:
            workspace.forget_inputs()
            self._make_inputs(x, widths, sizes)
        if is_new or self._position == self._start:
            self._fill_tables()
        rows = torch.cat([column.flatten(1) for column in columns], 1)
        self._schedule = list(reversed(rows.unbind()))

    def _columns(self, positions: Tensor, buffer_sizes: Sequence[int]) -> list[Tensor]:
        """The lengths, the slots in each size of KV buffer, and the angles, each as `[steps, sequences, ...]` words."""
        done = positions - self._start
        lengths = (self._visible.sum(1, keepdim=True) + done + 1).int()
        slots = (blocks_of(positions, places) for places in buffer_sizes)
        angles = (one.view(torch.int32) for one in self._angles(self._rope_start + done))
        return [column.transpose(0, 1) for column in (lengths, *slots, *angles)]

    def _make_inputs(self, x: Tensor, widths: Sequence[int], buffer_sizes: Sequence[int]) -> None:
        workspace = self._workspace
        words = functools.partial(torch.empty, dtype=torch.int32, device=x.device)
        workspace.schedule_row = words(sum(widths))
        lengths, *rest = workspace.schedule_row.split(list(widths))
        indices = {size: (words(len(x), workspace.positions), rest.pop(0)) for size in buffer_sizes}
        angles = [one.view(torch.float32).view(len(x), -1) for one in rest]
        pages = (
            PagedCache(kv_buffers[0].as_blocks(), kv_buffers[-1].as_blocks(), *indices[len(kv_buffers[0].data)])
            if kv_buffers
            else None
            for kv_buffers in workspace.kv_buffers
        )
        caches = list(map(LayerCache, pages, workspace.buffers))
        starts = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device)
        workspace.inputs = StepInputs(torch.empty_like(x), starts, lengths, angles, caches, workspace.counters)

    def _fill_tables(self) -> None:
        """A sequence's table lists its visible positions, those to come included, so padding needs no mask."""
        workspace = self._workspace
        assert workspace.inputs is not None
        hidden = torch.nn.functional.pad(~self._visible, (0, workspace.positions - self._start))
        positions = hidden.to(torch.uint8).argsort(dim=1, stable=True)
        layers = zip(workspace.kv_buffers, workspace.inputs.caches, strict=True)
        tables = {len(kv_buffers[0].data): layer_cache.pages.table for kv_buffers, layer_cache in layers if kv_buffers}
        for places, table in tables.items():
            table.copy_(blocks_of(positions, places))
