"""Gives a call the logits of its prompt and of each step: from the fused decoder wherever it can run, or the model."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from vllm_rocm._decode import memory
from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.prompt import run_prompt
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import Route, record
from vllm_rocm._transformers.generate.cache.adoption import Adoption
from vllm_rocm._transformers.generate.drafting.sources import DraftSources
from vllm_rocm._transformers.generate.fused_model import FusedModel
from vllm_rocm._transformers.generate.fused_prompt import first_inputs, prompt_of
from vllm_rocm._transformers.generate.fused_steps import FusedSteps
from vllm_rocm._transformers.generate.snapshot import BufferWatch
from vllm_rocm._transformers.settings import KEPT_DECODER, has_int8_cache

BY_LAYER = "decode_by_layer"


def record_by_layer(model: Any, reason: str) -> None:
    record(Route(BY_LAYER, reason))
    if has_int8_cache(model):
        warnings.warn(f"vllm_rocm: the cache has 16 bits outside the fused decoder, and {reason}", stacklevel=1)


@contextlib.contextmanager
def on_our_tensors() -> Iterator[None]:
    """A tensor that was made in inference mode could not be written by a later call outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Passes:
    def __init__(
        self, model: Any, keywords: dict[str, Any], max_length: float, sources: DraftSources, *, may_change: bool,
        returns_cache: bool,
    ) -> None:  # fmt: skip
        """With `may_change`, a user's code runs between the steps."""
        self.keywords = keywords
        self._model = model
        self._max_length = max_length
        self._sources = sources
        self._may_change = may_change
        self._returns_cache = returns_cache
        # A second thread, or a call from within a streamer, then finds none and makes its own.
        self._fused: FusedModel | None = vars(model).pop(KEPT_DECODER, None)
        self._is_refused = False  # The model itself, which holds for the whole call.
        self._last_reason: str | None = None
        self._run: FusedSteps | None = None
        self._rotary_watch: BufferWatch | None = None
        self._model_cache: ModelCache | None = None
        self._wanted = 0  # The positions that the cache is about to hold.

    @property
    def can_undo_a_step(self) -> bool:
        return self._run is not None and self._run.can_undo_a_step

    def first_logits(self, sequences: Tensor, config: Any) -> Tensor:
        if self._fused is not None and not self._fused.is_current(self._model, is_new_call=True):
            self._fused = None
        try:
            logits = self._fused_prompt(sequences, config)
        except UnsupportedError as error:
            self._note(error)
        else:
            self.keywords = self._model._update_model_kwargs_for_generation({}, self.keywords)
            return logits
        return self._after(self._model._prefill(sequences, config, self.keywords))

    def prepare_steps(self, sequences: Tensor) -> None:
        """While the card runs the prompt, the host can do what the first step needs besides its token."""
        if self._model_cache is not None and self._run is None and self._max_length > sequences.shape[1]:
            with contextlib.suppress(UnsupportedError), on_our_tensors():
                self._start_run(sequences).prepare()

    def notice_changes(self) -> None:
        """After a change to the model or the cache, the run ends."""
        if not self._may_change or self._fused is None:
            return
        is_current = self._fused.is_current(self._model, is_new_call=False)
        if not is_current:
            self._fused = None
            self._sources.stop("the model was changed during the call")
        if self._run is not None:
            is_watched = self._rotary_watch is None or self._rotary_watch.is_current()
            if not (is_current and is_watched and self._run.has_its_cache()):
                self._run.steps_left = 0

    def run_ahead(self, tokens: Tensor) -> None:
        if self._run is not None and self._run.steps_taken:
            with on_our_tensors():
                self._run.queue(tokens)

    def fused_steps(self, sequences: Tensor) -> FusedSteps | None:
        """The run that will take the next step, unless that is the model's own."""
        if self._run is not None and not self._run.steps_left:
            if taken := self._run.steps_taken:
                self.keywords = self._model._update_model_kwargs_for_generation({}, self.keywords, num_new_tokens=taken)
            self._run = None
        if self._run is None and not self._is_refused:
            try:
                with on_our_tensors():
                    self._start_run(sequences)
            except UnsupportedError as error:
                self._note(error)
        return self._run

    def watch_rotary(self) -> None:
        """This comes after a step is queued, whose own reads could pass for writes."""
        if self._may_change and self._rotary_watch is None and self._fused is not None:
            self._rotary_watch = BufferWatch(self._fused.body.rotary_emb)

    def next_logits(self, sequences: Tensor) -> Tensor:
        if (run := self.fused_steps(sequences)) is not None:
            with on_our_tensors():
                logits = run.take(sequences[:, -1])
                self.watch_rotary()
            return logits
        inputs = self._model.prepare_inputs_for_generation(sequences, next_sequence_length=1, **self.keywords)
        return self._after(self._model(**inputs, return_dict=True))

    def close(self, error: BaseException | None) -> None:
        """If the fused decoder ran out of memory, this raises an error that says how much would fit."""
        if self._run is not None:
            self._run.close()
        self._run = None
        had_mtp = error is not None and memory.is_out_of_memory(error) and self._sources.release_memory()
        self._sources.close(self._model_cache if error is None and self._returns_cache else None)
        if self._fused is not None:
            if (device := self._fused.workspace.device).type == "cuda":
                torch.cuda.current_stream(device).synchronize()  # The next call may use another stream.
            vars(self._model)[KEPT_DECODER] = self._fused
        cache, self._model_cache = self._model_cache, None
        if error is not None and cache is not None and memory.is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the pass's tensors.
            failure = memory.out_of_memory(cache, max(self._wanted, cache.length + 1))
            if had_mtp:
                failure = torch.OutOfMemoryError(f"{failure}. That is with use_mtp=False, which saves a layer")
            if not self._returns_cache:
                self.keywords["cache"].layers.clear()  # Whoever handles the error then has that memory.
            del cache
            raise failure from error

    def _inspected(self) -> FusedModel:
        if self._fused is None:
            try:
                with on_our_tensors():
                    self._fused = FusedModel(self._model)
            except UnsupportedError:
                self._is_refused = True
                raise
        return self._fused

    def _adoption(self, cache: Any, sequences: int) -> Adoption:
        return self._inspected().adoption(cache, sequences, is_int8=has_int8_cache(self._model))

    def _fused_prompt(self, sequences: Tensor, config: Any) -> Tensor:
        fused = self._inspected()
        inputs = first_inputs(self._model, sequences, config, self.keywords)
        # Phi-3 starts a new cache when its RoPE changes.
        cache = DynamicCache(config=fused.config) if inputs.get("cache") is None else inputs["cache"]
        with on_our_tensors():
            adoption = self._adoption(cache, len(sequences))
            prompt = prompt_of(fused, inputs, adoption.length, config.prefill_chunk_size)
            self.keywords["cache"] = cache
            self._wanted = prompt.end
            self._model_cache = adoption.adopt(is_users=self._returns_cache)
            prompt = self._sources.start(fused, self._model_cache, prompt, sequences, inputs.get("input_ids"))
            fused.workspace.counters.zero_()  # No call then depends on how an earlier one ended.
            return fused.decoder.finished(run_prompt(fused.workspace, self._model_cache, prompt))

    def _start_run(self, sequences: Tensor) -> FusedSteps:
        self._model_cache = self._rotary_watch = None
        adoption = self._adoption(self.keywords["cache"], len(sequences))
        most = self._max_length - sequences.shape[1]
        fused = self._inspected()
        self._run = FusedSteps(
            fused, adoption, self.keywords, len(sequences), most, is_users=self._returns_cache,
            note_hidden=None if self._sources.planner is None else self._sources.note_hidden,
        )  # fmt: skip
        self._model_cache = self._run.model_cache
        fused.workspace.counters.zero_()
        return self._run

    def _after(self, outputs: Any) -> Tensor:
        self.keywords = self._model._update_model_kwargs_for_generation(outputs, self.keywords)
        return outputs.logits[:, -1]

    def _note(self, error: UnsupportedError) -> None:
        self._model_cache = None
        if str(error) != self._last_reason:
            record_by_layer(self._model, str(error))
        self._last_reason = str(error)
        self._sources.stop(f"the fused decoder can't run: {error}")
