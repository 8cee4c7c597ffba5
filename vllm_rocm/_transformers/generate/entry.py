"""Gives `generate` our loop as its `custom_generate`. transformers then prepares the call as it does for its own."""

import contextvars
import copy
import functools
import inspect
from typing import Any

from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate import loop
from vllm_rocm._transformers.generate.drafting.request import DraftRequest, record_drafts_off, why_theirs
from vllm_rocm._transformers.generate.families import FAMILIES
from vllm_rocm._transformers.generate.fused_model import checked_decoder
from vllm_rocm._transformers.generate.passes import record_by_layer
from vllm_rocm._transformers.layers.stock_code import is_stock

_FUSED_MODES = ("greedy_search", "sample", "assisted_generation")
_SIGNATURE = inspect.signature(GenerationMixin.generate)
_is_in_our_generate = contextvars.ContextVar("is_in_our_generate", default=False)
_takes_our_loop = contextvars.ContextVar("takes_our_loop", default=False)

Keywords = dict[str, Any]


class FusedGenerationMixin(GenerationMixin):
    """Comes after a model's own classes, so it sees a call as their `generate` has left it."""

    @functools.wraps(GenerationMixin.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _SIGNATURE.bind(self, *args, **kwargs).arguments
        del call["self"]
        call |= call.pop("kwargs", {})
        ours = _keywords_for_our_loop(self, call)
        tokens = _is_in_our_generate.set(True), _takes_our_loop.set(bool(ours))
        try:
            return super().generate(**call | ours)
        finally:
            for token in tokens:
                token.var.reset(token)

    def _validate_generation_mode(self: Any, generation_mode: Any, *args: Any, **kwargs: Any) -> Any:
        """The limits of transformers' own drafting, such as one returned sequence, are not those of our loop."""
        mode = GenerationMode.SAMPLE if _takes_our_loop.get() else generation_mode
        return super()._validate_generation_mode(mode, *args, **kwargs)

    def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_in_our_generate.get():
            record_by_layer(self, "generate was called on a base class, or through a method taken before accelerate")
        return super()._sample(*args, **kwargs)


def why_not_fused(model: Any) -> str | None:
    """Why a plain call of this accelerated model would not take the fused decoder, on any card."""
    if reason := _why_not_this_model(model, {}) or _why_not_by_default(model):
        return reason
    try:
        checked_decoder(model, FAMILIES[model.config.model_type])
    except UnsupportedError as error:
        return str(error)
    return None


def _why_not_by_default(model: Any) -> str | None:
    """A call can override each of these."""
    fused_values = {
        "use_cache": (None, True),
        "cache_implementation": (None, "dynamic", "hybrid"),
        "num_beams": (None, 1),
        "output_attentions": (None, False),
        "output_hidden_states": (None, False),
    }
    for name, values in fused_values.items():
        if (value := getattr(model.generation_config, name, None)) not in values:
            return f"its generation config has {name}={value!r}"
    return None


def _keywords_for_our_loop(model: Any, call: Keywords) -> Keywords:
    """There are none if the call can't take our loop."""
    if reason := _why_not_this_model(model, call):
        record_by_layer(model, reason)
        return {}
    settings = {name: value for name, value in call.items() if name not in _SIGNATURE.parameters}
    config, _ = model._prepare_generation_config(call.get("generation_config"), **settings)
    if reason := _why_not_this_config(model, config, call):
        record_by_layer(model, reason)
        return {}

    # transformers passes neither the streamer nor the tokenizer on to a custom loop.
    added = {"custom_generate": functools.partial(_decode, call.get("streamer"), DraftRequest.of(model, config, call))}
    if config.stop_strings is None or call.get("tokenizer") is None:
        return added
    return added | _stop_strings_as_a_criterion(model, call, config.stop_strings)


def _stop_strings_as_a_criterion(model: Any, call: Keywords, stop_strings: Any) -> Keywords:
    criteria = StoppingCriteriaList(call.get("stopping_criteria") or ())
    if not any(type(each) is StopStringCriteria for each in criteria):  # One of the caller's takes its place.
        criteria.append(StopStringCriteria(call["tokenizer"], stop_strings))
    changed: Keywords = {"stopping_criteria": criteria}
    # They are cleared where they were set, because transformers warns of a keyword beside a config.
    if call.get("generation_config") is not None:
        changed["generation_config"] = copy.copy(call["generation_config"])
        changed["generation_config"].stop_strings = None
    if "stop_strings" in call or model.generation_config.stop_strings is not None:
        changed["stop_strings"] = None
    return changed


def _why_not_this_model(model: Any, call: Keywords) -> str | None:
    if model.config.model_type not in FAMILIES:
        return f"the fused decoder does not know the model type {model.config.model_type}"
    loops = type(model)._sample, GenerationMixin._sample
    if call.get("custom_generate") is not None or not all(map(is_stock, loops)):
        return "the model has a sampling loop of its own"
    is_sharded = is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)
    if call.get("synced_gpus") or is_sharded:
        return "the model is spread over several processes"
    return "the call uses continuous batching" if call.get("cache_implementation") == "paged" else None


def _why_not_this_config(model: Any, config: Any, call: Keywords) -> str | None:
    mode = config.get_generation_mode(call.get("assistant_model"))
    if mode not in _FUSED_MODES:
        return f"the call is {mode.value}; expected greedy search or sampling"
    if mode == GenerationMode.ASSISTED_GENERATION and (reason := why_theirs(model, config, call)):
        return reason
    return "the call heals its prompt's last token" if config.token_healing else None


def _decode(
    streamer: Any, request: DraftRequest, /, model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any,
    generation_config: Any, **keywords: Any,
) -> Any:  # fmt: skip
    prepared = input_ids, logits_processor, stopping_criteria, generation_config
    if reason := loop.why_by_layer(model, input_ids, generation_config, keywords):
        record_by_layer(model, reason)
        if request.is_wanted:
            record_drafts_off(f"the fused decoder can't run: {reason}")
        return model._sample(*prepared, streamer=streamer, **keywords)
    return loop.sample(model, *prepared, streamer, request, keywords)
