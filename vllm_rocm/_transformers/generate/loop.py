"""The loop of greedy and sampled `generate`. Its preparation and its prefill stay transformers' own.

    device   | step i            | choose token i | step i + 1                       | choose token i + 1
    host     | queues both of these               | reads token i, stops or streams

Only the model's step runs ahead of the stopping criteria. Processors, the random generator and streamers see what
they would see in transformers' loop. Those that a user wrote may also change the model, so it is watched then. A step
runs ahead of such a streamer only if it can be undone.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from vllm_rocm._ops.core.eligibility import card_for
from vllm_rocm._ops.gemm.dense import MAX_TOKENS
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import Route, record
from vllm_rocm._transformers.generate.fused_model import FusedModel
from vllm_rocm._transformers.generate.fused_steps import FusedSteps
from vllm_rocm._transformers.generate.snapshot import Snapshot, runs_users_code
from vllm_rocm._transformers.generate.token_choice import Sampler, StopChecker

BY_LAYER = "decode_by_layer"

# The decoder follows the first of these, and the rest matter only before the first token.
_KNOWN_KEYWORDS = {
    "cache", "attention_mask", "position_ids", "use_cache", "logits_to_keep",
    "inputs_embeds", "pixel_values", "token_type_ids", "mm_encoder_outputs", "tokenizer",
    "mm_token_type_ids", "image_grid_thw", "pixel_values_videos", "video_grid_thw",
}  # fmt: skip


def record_by_layer(reason: str) -> None:
    record(Route(BY_LAYER, reason))


def why_by_layer(model: Any, tokens: Tensor, config: Any, keywords: dict[str, Any]) -> str | None:
    """What can be told at once. The model's layers are looked at after the first token, so as not to delay it."""
    cache = keywords.get("cache")
    if config.output_attentions or config.output_hidden_states:
        return "the attention weights or the hidden states are asked for"
    if config.is_assistant:
        return "the model drafts for another"
    if not keywords.get("use_cache") or cache is None:
        return "the call uses no cache"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"the cache is a {type(cache).__name__}; expected a DynamicCache that is not offloaded"
    for name, value in keywords.items():
        if name not in _KNOWN_KEYWORDS and value is not None and value is not False:
            return f"generate was given {name}"
    if keywords.get("position_ids") is None:
        return "the model's forward takes no position_ids"
    if not 0 < len(tokens) <= MAX_TOKENS:
        return f"there are {len(tokens)} sequences; expected up to {MAX_TOKENS}"
    if torch_internals.is_any_autocast_enabled():
        return "autocast is on"
    try:
        card_for([tokens, next(model.parameters())])
    except UnsupportedError as error:
        return str(error)
    return None


class _Steps:
    """Gives the logits of each step: from the fused decoder wherever it can run, and otherwise from the model."""

    def __init__(self, model: Any, keywords: dict[str, Any], max_length: float, may_change: bool) -> None:
        self.keywords = keywords
        self._model = model
        self._max_length = max_length
        self._fused_model: FusedModel | None = None
        self._last_reason: str | None = None
        self._run: FusedSteps | None = None
        self._may_change = may_change
        self._snapshot: Snapshot | None = None

    def after(self, outputs: Any) -> Tensor:
        self.keywords = self._model._update_model_kwargs_for_generation(outputs, self.keywords)
        return outputs.logits[:, -1]

    def notice_changes(self) -> None:
        """After a change, the run ends and the model is inspected again."""
        if self._snapshot is not None and not self._snapshot.is_current():
            self._snapshot = self._fused_model = self._last_reason = None
            if self._run is not None:
                self._run.steps_left = 0

    @property
    def can_undo_a_step(self) -> bool:
        return self._run is not None and self._run.can_undo_a_step

    def run_ahead(self, tokens: Tensor, *, may_be_undone: bool) -> None:
        """A recurrent state can't go back, as it must if it is returned after a stop or the model is changed."""
        if self._run is not None and (self.can_undo_a_step or not may_be_undone):
            self._run.queue(tokens)

    def next_logits(self, sequences: Tensor) -> Tensor:
        if self._run is not None and not self._run.steps_left:
            taken = self._run.steps_taken
            self.close(refill=True)
            self.keywords = self._model._update_model_kwargs_for_generation({}, self.keywords, num_new_tokens=taken)
        if self._run is None:
            self._try_to_fuse(self._max_length - sequences.shape[1])
        if self._run is not None:
            logits = self._run.take(sequences[:, -1])
        else:
            inputs = self._model.prepare_inputs_for_generation(sequences, next_sequence_length=1, **self.keywords)
            logits = self.after(self._model(**inputs, return_dict=True))
        # It comes after the step, whose own reads could pass for writes.
        if self._may_change and self._snapshot is None and self._fused_model is not None:
            self._snapshot = Snapshot(self._model, self._fused_model.tensors_read_ahead())
        return logits

    def close(self, *, refill: bool, failed: bool = False) -> None:
        if self._run is not None:
            self._run.close(refill=refill, failed=failed)
        self._run = None

    def _try_to_fuse(self, most: float) -> None:
        # A refusal of the model itself holds for the whole call. Any other may pass with the next step.
        if self._last_reason and self._fused_model is None:
            return
        keywords = self.keywords
        try:
            if self._fused_model is None:
                self._fused_model = FusedModel(self._model)
            cache = keywords["cache"]
            self._run = FusedSteps(
                self._fused_model, cache, keywords.get("attention_mask"), keywords["position_ids"], most
            )
        except UnsupportedError as error:
            if str(error) != self._last_reason:
                record_by_layer(str(error))
            self._last_reason = str(error)
            return
        self._run.open()


def sample(
    model: Any, sequences: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, keywords: dict[str, Any]
) -> Any:
    returns_cache = config.return_dict_in_generate or getattr(keywords["cache"], "_is_user_defined", False)
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    sampler = Sampler(processors, config.do_sample)
    stop_checker = StopChecker(criteria, config._pad_token_tensor, sequences)
    has_users_streamer = streamer is not None and runs_users_code(streamer)
    may_change = has_users_streamer or any(map(runs_users_code, (*processors, *criteria)))
    steps = _Steps(model, keywords, criteria.max_length or math.inf, may_change)

    logits = steps.after(model._prefill(sequences, config, keywords))
    try:
        while True:
            logits = logits.to(sequences.device, torch.float32, copy=True)
            scores = sampler.scores(sequences, logits)
            if all_scores is not None:
                all_scores += (scores,)
            if all_logits is not None:
                all_logits += (logits,)
            tokens, witness = sampler.choose(scores)
            tokens = stop_checker.padded(tokens)
            sequences = torch.cat([sequences, tokens[:, None]], 1)
            stop_checker.start_reading(sequences, tokens, all_scores, witness)
            # Looking for changes takes the host's time, so it is best done while the device runs the next step.
            looks_later = has_users_streamer or steps.can_undo_a_step
            if not looks_later:
                steps.notice_changes()
            # A criterion may have changed the tokens.
            steps.run_ahead(sequences[:, -1], may_be_undone=returns_cache or has_users_streamer)
            tokens_on_host = stop_checker.finish_reading()
            if streamer is not None:
                streamer.put(tokens_on_host)
            if stop_checker.all_done:
                break
            if looks_later:
                steps.notice_changes()
            logits = steps.next_logits(sequences)
        steps.close(refill=returns_cache)
    except BaseException:
        steps.close(refill=returns_cache, failed=True)
        raise

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    cache = steps.keywords["cache"]
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=all_scores, logits=all_logits, cache=cache)  # type: ignore[arg-type]
