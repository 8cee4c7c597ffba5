"""Gives `generate` our loop as its `custom_generate`. transformers then prepares the call as it does for its own."""

import functools
import inspect
from typing import Any

from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from vllm_rocm._transformers.generate import loop
from vllm_rocm._transformers.generate.families import FAMILIES
from vllm_rocm._transformers.layers.stock_code import is_stock

_FUSED_MODES = ("greedy_search", "sample")
_PARAMETERS = [
    name for name in inspect.signature(GenerationMixin.generate).parameters if name not in ("self", "kwargs")
]

Keywords = dict[str, Any]


def with_our_loop(model: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[tuple[Any, ...], Keywords]:
    """The arguments for `generate`. They are those that were given, if the call can't take our loop."""
    call = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    if reason := _why_not_this_model(model, call):
        loop.record_by_layer(reason)
        return args, kwargs
    settings = {name: value for name, value in call.items() if name not in _PARAMETERS}
    config, _ = model._prepare_generation_config(call.get("generation_config"), **settings)
    if reason := _why_not_this_config(config, call):
        loop.record_by_layer(reason)
        return args, kwargs

    # transformers passes neither the streamer nor the tokenizer on to a custom loop.
    added = {"custom_generate": functools.partial(_decode, call.get("streamer"))}
    if config.stop_strings is not None and call.get("tokenizer") is not None:
        criteria = StoppingCriteriaList(call.get("stopping_criteria") or ())
        if not any(type(each) is StopStringCriteria for each in criteria):  # One of the caller's takes its place.
            criteria.append(StopStringCriteria(call["tokenizer"], config.stop_strings))
        added |= {"stopping_criteria": criteria, "stop_strings": None}  # type: ignore[dict-item]
    by_position = tuple(added.pop(name, value) for name, value in zip(_PARAMETERS, args, strict=False))
    return by_position, kwargs | added


def _why_not_this_model(model: Any, call: Keywords) -> str | None:
    if model.config.model_type not in FAMILIES:
        return f"the fused decoder does not know the model type {model.config.model_type}"
    if call.get("custom_generate") is not None or not is_stock(type(model)._sample):
        return "the model has a sampling loop of its own"
    parameters = inspect.signature(model._original.generate).parameters.values()
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        return "the model's own generate takes no custom_generate"
    is_sharded = is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)
    if call.get("synced_gpus") or is_sharded:
        return "the model is spread over several processes"
    return "the call uses continuous batching" if call.get("cache_implementation") == "paged" else None


def _why_not_this_config(config: Any, call: Keywords) -> str | None:
    mode = config.get_generation_mode(call.get("assistant_model"))
    if mode not in _FUSED_MODES:
        return f"the call is {mode.value}; expected greedy search or sampling"
    return "the call heals its prompt's last token" if config.token_healing else None


def _decode(
    streamer: Any, /, model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
    **keywords: Any,
) -> Any:  # fmt: skip
    prepared = input_ids, logits_processor, stopping_criteria, generation_config
    reason = loop.why_stock_loop(model, input_ids, generation_config, keywords)
    if reason is None and generation_config.get_generation_mode() in _FUSED_MODES:
        return loop.sample(model, *prepared, streamer, keywords)
    if reason is None:
        raise ValueError("the model's own generate changed the call's mode after our loop was chosen for it")
    loop.record_by_layer(reason)
    return model._sample(*prepared, streamer=streamer, **keywords)
