"""A call's drafters, from its prompt to its end."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from vllm_rocm import _plan
from vllm_rocm._decode import memory
from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.drafts.assistant import Assistant
from vllm_rocm._decode.drafts.costs import Costs
from vllm_rocm._decode.drafts.draft_model import DraftParts
from vllm_rocm._decode.drafts.drafter import Choose, Drafter
from vllm_rocm._decode.drafts.lookup import Lookup
from vllm_rocm._decode.drafts.mtp import Mtp, MtpContext
from vllm_rocm._decode.drafts.planner import Plan, Planner
from vllm_rocm._decode.drafts.shared_kv import SharedKvAssistant
from vllm_rocm._decode.forward import Decoder
from vllm_rocm._decode.prompt import Prompt
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.drafting.mtp_layer import mtp_workspace, release_mtp
from vllm_rocm._transformers.generate.drafting.request import DraftRequest, record_drafts_off
from vllm_rocm._transformers.generate.drafting.shared_kv import shared_kv_assistant
from vllm_rocm._transformers.generate.fused_model import FusedModel
from vllm_rocm._transformers.settings import KEPT_DECODER, has_int8_cache


class DraftSources:
    def __init__(self, model: Any, request: DraftRequest) -> None:
        self.planner: Planner | None = None  # There is one while drafting is on.
        self.vocabulary = 0
        self._model = model
        self._request = request
        self._is_wanted = request.is_wanted
        self._drafters: list[Drafter] = []
        self._mtp: Mtp | None = None
        self._fused: FusedModel | None = None
        self._fused_assistant: FusedModel | None = None

    def stop(self, reason: str) -> None:
        if self._is_wanted:
            record_drafts_off(reason)
        self._is_wanted = False
        self.planner = self._mtp = None
        self._drafters = []

    def start(self, fused: FusedModel, cache: ModelCache, prompt: Prompt, sequences: Tensor, ids: Any) -> Prompt:
        """Returns the prompt as it must be run. `ids` are its new tokens, unless it was given as embeddings."""
        self._fused = fused
        # It would miss this call's tokens, unless the MTP layer takes it.
        context, cache.paged[0].mtp_context = cache.paged[0].mtp_context, None
        if any(layer.records_past for layer in cache.recurrent):
            self.stop("the cache's recurrent layers record their past")
        if 2 * cache.sequences > _plan.MAX_SKINNY_TOKENS:
            self.stop(f"a pass takes up to {_plan.MAX_SKINNY_TOKENS} tokens, and there are {cache.sequences} sequences")
        if sequences.device != cache.device:
            self.stop("the tokens are not on the model's device")
        if not self._is_wanted:
            return prompt
        request = self._request
        self.vocabulary = fused.decoder.head.rows
        costs = fused.costs
        if request.lookup:
            self._drafters.append(Lookup(sequences, request.lookup, request.longest_match, self.vocabulary))
        if request.assistant is not None:
            self._add_assistant(cache, prompt, sequences.shape[1], costs)
        if request.uses_mtp:
            self._add_mtp(fused, cache, prompt, costs)
        if self._drafters:
            self.planner = Planner(self._drafters, costs, cache.sequences, is_constant=request.is_constant)
        if ids is None or not any(isinstance(drafter, Mtp | SharedKvAssistant) for drafter in self._drafters):
            return prompt
        if self._mtp is not None and isinstance(context, MtpContext):
            self._mtp.resume(context, cache.length)
        past = cache.length

        def observe(first: int, hidden: Tensor) -> None:
            self.note_hidden(first, ids[:, first - past : first - past + hidden.shape[1]], hidden)

        return prompt._replace(observe=observe)

    def note_tokens(self, tokens: Sequence[Sequence[int]]) -> None:
        for drafter in self._drafters:
            drafter.note_tokens(tokens)

    def note_hidden(self, position: int, tokens: Tensor, hidden: Tensor) -> None:
        with self._stopping_on_failure():
            for drafter in self._drafters:
                drafter.note_hidden(position, tokens, hidden)

    def draft(self, plan: Plan, sequences: Tensor, choose: Choose) -> Tensor | None:
        """None means that drafting has stopped."""
        with self._stopping_on_failure():
            return plan.drafter.draft(sequences, plan.drafts, choose)
        return None

    def release_memory(self) -> bool:
        """Stops drafting, and takes the MTP layer off the card. Returns whether this call was using that."""
        had_mtp = self._mtp is not None
        self.stop("memory ran out")
        if self._fused is not None:
            release_mtp(self._model, self._fused)
        return had_mtp

    def close(self, returned: ModelCache | None) -> None:
        if returned is not None and self._mtp is not None:
            returned.paged[0].mtp_context = self._mtp.context
        if self._fused_assistant is not None:
            vars(self._request.assistant)[KEPT_DECODER] = self._fused_assistant
        self.planner = self._mtp = None
        self._drafters = []

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        """The call can do without a drafter that has no room."""
        try:
            yield
        except RuntimeError as error:
            if not memory.is_out_of_memory(error):
                raise
            self.release_memory()

    def _add_assistant(self, cache: ModelCache, prompt: Prompt, columns: int, costs: Costs) -> None:
        assistant = self._request.assistant
        fused = vars(assistant).pop(KEPT_DECODER, None)
        try:
            if fused is None or not fused.is_current(assistant, is_new_call=True):
                fused = FusedModel(assistant)
            self._fused_assistant = fused
            if (fused.workspace.device, fused.decoder.head.rows) != (cache.device, self.vocabulary):
                raise UnsupportedError("it is on another device than the model, or its head has another size")
            if fused.decoder.stem is None:
                self._drafters.append(self._with_its_own_cache(fused, cache, prompt, columns, costs))
            else:
                assert self._fused is not None
                parts = assistant, fused, self._fused, cache, prompt.visible, self._request.most
                self._drafters.append(shared_kv_assistant(*parts))
        except UnsupportedError as error:
            _warn(f"the assistant does not draft. It must be accelerated and able to take the fused decoder: {error}")

    def _with_its_own_cache(
        self, fused: FusedModel, cache: ModelCache, prompt: Prompt, columns: int, costs: Costs
    ) -> Assistant:
        own = _new_cache(fused, fused.decoder, cache.sequences, self._request.assistant)
        parts = DraftParts(fused.workspace, fused.embedder, fused.text_angles)
        # With embeddings or a cache, the call may have the ids of only the latest positions.
        visible = None if prompt.visible is None else prompt.visible[:, max(prompt.end - columns, 0) :]
        return Assistant(parts, own, visible, self._request.most, costs)

    def _add_mtp(self, fused: FusedModel, cache: ModelCache, prompt: Prompt, costs: Costs) -> None:
        try:
            workspace = mtp_workspace(self._model, fused)
        except UnsupportedError as error:
            if self._request.demands_mtp:
                raise ValueError(f"generate: use_mtp is set, and {error}") from None
            _warn(f"the MTP layer does not draft: {error}")
            return
        parts = DraftParts(workspace, fused.embedder, fused.text_angles)
        new_cache = functools.partial(_new_cache, fused, workspace.decoder, cache.sequences, self._model)
        self._mtp = Mtp(parts, new_cache, prompt.visible, self._request.most, costs)
        self._drafters.append(self._mtp)


def _new_cache(fused: FusedModel, decoder: Decoder, sequences: int, model: Any) -> ModelCache:
    """`decoder` is the model's own, or that of its MTP layer."""
    cache = DynamicCache(config=fused.config if decoder is fused.decoder else None)
    return fused.adoption(cache, sequences, is_int8=has_int8_cache(model), decoder=decoder).adopt(is_users=False)


def _warn(reason: str) -> None:
    record_drafts_off(reason)
    warnings.warn(f"vllm_rocm: {reason}", stacklevel=1)
