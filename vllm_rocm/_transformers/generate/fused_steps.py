"""A run of the fused decoder's steps, on a transformers cache that stays true throughout."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from vllm_rocm._decode.replay.replayer import QueuedPass
from vllm_rocm._decode.schedule import StepSchedule
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import record
from vllm_rocm._transformers.generate.adoption import Adoption
from vllm_rocm._transformers.generate.cache_layers import FusedLayer
from vllm_rocm._transformers.generate.fused_model import MISMATCH, FusedModel


class FusedSteps:
    """Making one raises UnsupportedError if the next step can't be fused."""

    def __init__(
        self, fused: FusedModel, adoption: Adoption, keywords: dict[str, Any], sequences: int, most: float, *,
        is_users: bool,
    ) -> None:  # fmt: skip
        """The keywords' mask and positions include the coming token. No more than `most` steps will be asked for."""
        self._fused = fused
        self._cache = keywords["cache"]
        device = fused.workspace.device
        length = adoption.length
        mask = keywords.get("attention_mask")
        if mask is not None and mask.shape != (sequences, length + 1):
            raise UnsupportedError(MISMATCH)
        visible = None if mask is None else mask.to(device, torch.bool)
        rope_start = fused.rope_positions(keywords["position_ids"][..., -1:], sequences, 1)
        self.steps_left, reason = min([(most, ""), *fused.stops_ahead(length, visible, rope_start)])
        if self.steps_left < 1:
            raise UnsupportedError(reason)
        self.steps_taken = 0
        self.model_cache = adoption.adopt(is_users=is_users)
        self.can_undo_a_step = not self.model_cache.recurrent
        self._length = length
        self._queued: QueuedPass | None = None
        cached = None if visible is None else visible[:, :-1]
        steps = int(min(self.steps_left, 2**30))
        self._schedule = StepSchedule(fused.workspace, self.model_cache, cached, rope_start, fused.angles, steps)

    def has_its_cache(self) -> bool:
        """False once a user's code has changed the cache in any way but through the views that it shows."""
        layers, stores = self._cache.layers, self.model_cache.layers
        length = self._length + self.steps_taken
        return len(layers) == len(stores) and all(
            isinstance(layer, FusedLayer) and layer.store is store and store.length == length and layer.is_intact()
            for layer, store in zip(layers, stores, strict=True)
        )

    def prepare(self) -> None:
        self._schedule.prepare()

    def queue(self, tokens: Tensor) -> None:
        """Starts the step of these tokens. With `can_undo_a_step`, it counts only if `take` follows."""
        if self._queued is None and self.steps_left:
            embeddings = self._fused.body.embed_tokens(tokens)
            self._queued = self._schedule.queue(self._fused.decoder.as_stream(embeddings))

    def take(self, tokens: Tensor) -> Tensor:
        self.queue(tokens)
        assert self._queued is not None
        logits, calls = self._queued
        self._schedule.commit()
        self._queued = None
        self.steps_left -= 1
        self.steps_taken += 1
        for call in calls:
            record(call)
        return self._fused.decoder.finished(logits)

    def close(self) -> None:
        if self._schedule.is_starting and self.model_cache.is_users and not self.can_undo_a_step:
            self._empty_the_cache()

    def _empty_the_cache(self) -> None:
        """Some recurrent states may hold a token that others lack. `generate` refills an empty cache correctly."""
        self._cache.layers[:] = DynamicCache(config=self._fused.config).layers
        warnings.warn(
            "vllm_rocm: the cache was emptied, because a step of its recurrent layers was cut short", stacklevel=1
        )
