"""Moves a transformers cache into the fused decoder for a run of steps, and back."""

import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from vllm_rocm._decode.deltanet import DeltaNet
from vllm_rocm._decode.replay import Queued
from vllm_rocm._decode.run import Run
from vllm_rocm._decode.workspace import Workspace, leaves_of
from vllm_rocm._ops.eligibility import card_for, is_plain
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import record
from vllm_rocm._transformers.cache_layers import HeldStates, held_layers
from vllm_rocm._transformers.customisation import why_customised
from vllm_rocm._transformers.description import describe
from vllm_rocm._transformers.families import FAMILIES, rope_layer_types

# Not an attribute of the model, which must still copy and pickle. A call takes its model's entry out while it runs, so
# a second thread, or a call from within a streamer, gets a workspace of its own.
WORKSPACES: weakref.WeakKeyDictionary[nn.Module, Workspace] = weakref.WeakKeyDictionary()


class FusedModel:
    """A model that the fused decoder can stand in for. Otherwise making one raises UnsupportedError."""

    def __init__(self, model: Any) -> None:
        self.model = model
        try:
            self._inspect(model)
        except AttributeError as error:
            raise UnsupportedError(f"a layer is not of a kind that the decoder knows: {error}") from error

    def _inspect(self, model: Any) -> None:
        family = FAMILIES.get(model.config.model_type)
        if family is None:
            raise UnsupportedError("the model's model_type has been changed")
        if reason := why_customised(model, family):
            raise UnsupportedError(reason)
        self._family = family
        self.body = model.get_submodule(family.body)
        embeddings = self.body.embed_tokens.weight
        parameters = [named for part in (self.body, model.lm_head) for named in part.named_parameters()]
        for name, parameter in parameters:
            if not is_plain(parameter):
                raise UnsupportedError(f"{name} is a {type(parameter).__name__}, which is not a plain tensor")
        wide = f".mlp.{family.router}.", ".A_log", ".dt_bias"  # Their kernels take float32 too.
        dtypes = {
            each.dtype
            for name, each in parameters
            if each.dtype != torch.float32 or not any(part in name for part in wide)
        }
        if len(dtypes) > 1 or embeddings.dtype not in HALVES:
            raise UnsupportedError("the model's weights are not all float16 or all bfloat16")
        self.decoder = describe(model, family)
        self.layer_types = rope_layer_types(family, self.body.config)
        if any("dynamic" in parameters["rope_type"] for parameters in self._rope_parameters()):
            raise UnsupportedError("the model's RoPE is dynamic")
        card_for([embeddings, *(leaf for leaf in leaves_of(self.decoder) if isinstance(leaf, Tensor))])

    def rope_start(self, positions: Tensor) -> Tensor:
        """The coming token's. With three axes, a fourth in front of them counts the text's tokens."""
        if self._family.rope_has_three_axes:
            return positions.reshape(-1, *positions.shape[-2:])[-3:, :, -1:].expand(3, -1, -1)
        if positions.dim() != 2:
            raise UnsupportedError("the attention mask or the positions do not match the cache")
        return positions[:, -1:]

    def angles(self, positions: Tensor) -> list[Tensor]:
        """The model's own module computes them, so any static scaling holds."""
        in_fp32 = torch.empty(0, dtype=torch.float32, device=positions.device)
        angles = []
        for layer_type in self.layer_types:
            cosines, sines = self.body.rotary_emb(in_fp32, positions, *([layer_type] if layer_type else []))
            pairs = cosines.shape[-1] // (2 if self._family.repeats_angles else 1)
            angles.append(torch.cat([cosines[..., :pairs], sines[..., :pairs]], -1))
        return angles

    def require_rotation(self, rope_start: Tensor) -> None:
        """Only its result shows how much of a head the model's module turns."""
        widths = [angles.shape[-1] for angles in self.angles(rope_start)]
        mixers = (layer.mixer for layer in self.decoder.layers if not isinstance(layer.mixer, DeltaNet))
        if not all(mixer.can_rotate(widths) for mixer in mixers):
            raise UnsupportedError("the model's RoPE turns no part of a head, or more than the decoder's takes")

    def stops_ahead(self, visible: Tensor, rope_start: Tensor) -> Iterator[tuple[int, str]]:
        """How many steps away each point is that a run can't pass, and why. `visible` includes the coming token."""
        length = visible.shape[1] - 1
        windows = [layer.mixer.window for layer in self.decoder.layers if layer.mixer.window]
        # transformers counts padding as part of a window, and our tables leave it out.
        if windows and (visible[:, :-1] & ~visible[:, 1:]).any():
            yield max(min(windows) - length, 0), "a sliding window spans padding within a sequence"
        reason = "the model changes its RoPE at this length"
        # Phi-3 computes its whole cache again at this length.
        if (recomputes_at := getattr(self.body.config, "original_max_position_embeddings", None) or -1) >= length:
            yield recomputes_at - length, reason
        for parameters in self._rope_parameters():
            if parameters["rope_type"] == "longrope":
                ahead = parameters["original_max_position_embeddings"] - int(rope_start.max())
                if ahead >= 0:
                    yield ahead, reason

    def _rope_parameters(self) -> list[dict[str, Any]]:
        parameters = self.body.rotary_emb.config.rope_parameters
        return [parameters[layer_type] if layer_type else parameters for layer_type in self.layer_types]


class FusedSteps:
    """Making one changes nothing, and raises UnsupportedError if the next step can't be fused.

    From `open` until `close`, the cache's layers are empty, so that its tokens are in memory once.
    """

    def __init__(self, fused: FusedModel, cache: Any, mask: Tensor | None, positions: Tensor, most: float) -> None:
        """`mask` and `positions` include the coming token. No more than `most` steps will be asked for."""
        self._fused = fused
        self._cache = cache
        self._length = int(cache.get_seq_length())
        self._layers = list(held_layers(fused.decoder, cache, self._length))
        self.can_undo_a_step = not any(isinstance(layer, HeldStates) for layer in self._layers)
        keys = next((held.layer.keys for held in self._layers if not isinstance(held, HeldStates)), None)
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
        self._queued: Queued | None = None
        self._has_uncounted_step = False
        self._workspace = Workspace(keys.device)

    def open(self) -> None:
        kept = WORKSPACES.pop(self._fused.model, None)
        if kept is not None and kept.device == self._workspace.device:
            self._workspace = kept
        workspace = self._workspace
        steps = int(min(self.steps_left, 2**30))
        workspace.adapt(self._fused.decoder, [layer.needs() for layer in self._layers], self._length + steps)
        workspace.grow(self._length + 1)
        for index, layer in enumerate(self._layers):
            for ring in workspace.rings[index]:
                ring.reserve(workspace.positions)
            layer.move_into(workspace.rings[index], workspace.buffers[index])
            self._moved.append(index)
            layer.forget()
        self._run = Run(self._fused.decoder, workspace, self._visible, self._rope_start, self._fused.angles, steps)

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
            rings = workspace.rings[index]
            # What we don't keep becomes the cache's own, without a copy unless a ring has wrapped.
            self._layers[index].refill(rings, workspace.buffers[index], self.steps_taken, copy=keeps)
            self._moved.pop()
            for ring in () if keeps else rings:
                ring.release()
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
