"""Moves a transformers cache into the fused decoder for a run of steps, and back."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from vllm_rocm._decode.replay import QueuedStep
from vllm_rocm._decode.schedule import StepSchedule
from vllm_rocm._decode.workspace import Workspace
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import record
from vllm_rocm._transformers.generate.cache_layers import RecurrentCacheLayer, cache_layers_of
from vllm_rocm._transformers.generate.fused_model import FusedModel

# Not an attribute of the model, which must still copy and pickle. A call takes its model's entry out while it runs, so
# a second thread, or a call from within a streamer, gets a workspace of its own.
WORKSPACES: weakref.WeakKeyDictionary[nn.Module, Workspace] = weakref.WeakKeyDictionary()


class FusedSteps:
    """Making one changes nothing, and raises UnsupportedError if the next step can't be fused.

    From `open` until `close`, the cache's layers are empty, so that its tokens are in memory once.
    """

    def __init__(self, fused: FusedModel, cache: Any, mask: Tensor | None, positions: Tensor, most: float) -> None:
        """`mask` and `positions` include the coming token. No more than `most` steps will be asked for."""
        self._fused = fused
        self._cache = cache
        self._length = int(cache.get_seq_length())
        self._layers = list(cache_layers_of(fused.decoder, cache, self._length))
        self.can_undo_a_step = not any(isinstance(layer, RecurrentCacheLayer) for layer in self._layers)
        keys = next((held.layer.keys for held in self._layers if not isinstance(held, RecurrentCacheLayer)), None)
        if keys is None:
            raise UnsupportedError("the model has no layer with attention")
        sequences = len(keys)
        if mask is None:
            mask = torch.ones(sequences, self._length + 1, dtype=torch.bool, device=keys.device)
        if mask.shape != (sequences, self._length + 1):
            raise UnsupportedError("the attention mask or the positions do not match the cache")
        self._visible = mask[:, :-1].to(keys.device, torch.bool)
        self._rope_start = fused.rope_start(positions).to(keys.device)
        self.steps_left, reason = min([(most, ""), *fused.stops_ahead(mask.bool(), self._rope_start)])
        if self.steps_left < 1:
            raise UnsupportedError(reason)
        fused.require_rotation(self._rope_start)
        self.steps_taken = 0
        self._moved: list[int] = []  # The layers whose tokens are in the workspace alone.
        self._queued: QueuedStep | None = None
        self._has_uncounted_step = False
        self._workspace = Workspace(keys.device)

    def open(self) -> None:
        kept = WORKSPACES.pop(self._fused.model, None)
        if kept is not None and kept.device == self._workspace.device:
            self._workspace = kept
        workspace = self._workspace
        steps = int(min(self.steps_left, 2**30))
        workspace.adapt(self._fused.decoder, [layer.spec() for layer in self._layers], self._length + steps)
        workspace.grow(self._length + 1)
        for index, layer in enumerate(self._layers):
            for kv in workspace.kv_buffers[index]:
                kv.reserve(workspace.positions)
            layer.move_into(workspace.kv_buffers[index], workspace.buffers[index])
            self._moved.append(index)
            layer.forget()
        self._run = StepSchedule(
            self._fused.decoder, workspace, self._visible, self._rope_start, self._fused.angles, steps
        )

    def queue(self, tokens: Tensor) -> None:
        """Starts the step of these tokens. With `can_undo_a_step`, it counts only if `take` follows."""
        if self._queued is None and self.steps_left:
            x = self._fused.body.embed_tokens(tokens)
            self._has_uncounted_step = True
            self._queued = self._run.queue(x)

    def take(self, tokens: Tensor) -> Tensor:
        self.queue(tokens)
        assert self._queued is not None
        logits, calls = self._queued
        self._queued = None
        self.steps_left -= 1
        self.steps_taken += 1
        self._has_uncounted_step = False
        for call in calls:
            record(call)
        return logits

    def close(self, *, refill: bool, failed: bool = False) -> None:
        """With `refill`, the cache gets back its tokens and those of the steps that were taken.

        If this is interrupted or runs out of memory, a second call finishes the work.
        """
        workspace = self._workspace
        keeps = not failed and workspace.is_worth_keeping()
        if not keeps:
            workspace.forget_inputs()
        if refill and self._has_uncounted_step and not self.can_undo_a_step:
            self._empty_the_cache()
        while refill and self._moved:
            index = self._moved[-1]
            kv_buffers = workspace.kv_buffers[index]
            # What we don't keep becomes the cache's own, without a copy unless a KV buffer has wrapped.
            self._layers[index].refill(kv_buffers, workspace.buffers[index], self.steps_taken, copy=keeps)
            self._moved.pop()
            for kv in () if keeps else kv_buffers:
                kv.release()
        if workspace.device.type == "cuda":
            torch.cuda.current_stream(workspace.device).synchronize()  # The next call may use another stream.
        if not keeps:
            workspace.clear()
        WORKSPACES[self._fused.model] = workspace

    def _empty_the_cache(self) -> None:
        """Some recurrent states may hold a token that others lack. `generate` refills an empty cache correctly."""
        self._cache.layers[:] = DynamicCache(config=self._fused.model.config).layers
        self._moved.clear()
        self._has_uncounted_step = False
        warnings.warn(
            "vllm_rocm: the cache was emptied, because a step of its recurrent layers was cut short", stacklevel=1
        )
