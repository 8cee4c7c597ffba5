"""The methods of a transformers model that must know of our layers."""

import functools
import inspect
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from vllm_rocm._transformers import generation
from vllm_rocm._transformers.attention_choice import (
    choose_our_attention,
    copy_configs,
    restore_attention,
    why_attention_stays,
)
from vllm_rocm._transformers.checkpoint.saving import Save, save_checkpoint
from vllm_rocm._transformers.classes import Subclassed, extend_class, is_stock
from vllm_rocm._transformers.families import FAMILIES
from vllm_rocm._transformers.fused_steps import WORKSPACES
from vllm_rocm._transformers.linears import QuantizedLinear
from vllm_rocm._transformers.slots import quantized_weights

_FUSED_MODES = ("greedy_search", "sample")


class AcceleratedModel(Subclassed):
    def _validate_generation_mode(self: Any, generation_mode: Any, *args: Any, **kwargs: Any) -> None:
        """Every `generate` comes here, whichever loop it then takes."""
        super()._validate_generation_mode(generation_mode, *args, **kwargs)  # type: ignore[misc]
        if not isinstance(self, DecodingModel):
            generation.record_by_layer(f"the fused decoder does not know the model type {self.config.model_type}")
        elif generation_mode not in _FUSED_MODES:
            generation.record_by_layer(f"the call is {generation_mode.value}; expected greedy search or sampling")

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _save_pretrained(self, super().save_pretrained, *args, **kwargs)  # type: ignore[misc]

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(head := self.get_output_embeddings(), QuantizedLinear):
            label = head.weight._FORMAT.label
            raise ValueError(f"can't resize the embeddings: the head is {label}. Resize the model before quantizing it")
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]

    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        if restore_attention(self):
            message = "vllm_rocm: continuous batching needs transformers' own attention, so the model has it again"
            warnings.warn(message, stacklevel=2)
        return super().init_continuous_batching(*args, **kwargs)  # type: ignore[misc]


class DecodingModel(AcceleratedModel):
    """A model of a family that the fused decoder knows."""

    def _sample(
        self: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **keywords: Any,
    ) -> Any:
        stock_loop = super()._sample  # type: ignore[misc]
        arguments = input_ids, logits_processor, stopping_criteria, generation_config
        if synced_gpus:
            reason: str | None = "the model is spread over several processes"
        elif not is_stock(stock_loop):
            reason = "the model has a sampling loop of its own"
        else:
            reason = generation.why_stock_loop(self, input_ids, generation_config, keywords)
        if reason is None:
            return generation.sample(self, *arguments, streamer, keywords)
        generation.record_by_layer(reason)
        return stock_loop(*arguments, synced_gpus=synced_gpus, streamer=streamer, **keywords)

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A model that leaves its card must leave no memory there."""
        WORKSPACES.pop(self, None)
        return super()._apply(*args, **kwargs)  # type: ignore[misc]


def _save_pretrained(model: Any, save: Save, *args: Any, **kwargs: Any) -> Any:
    # With an adapter loaded, transformers saves the adapter alone.
    if not quantized_weights(model) or getattr(model, "_hf_peft_config_loaded", False):
        return save(*args, **kwargs)
    options = inspect.signature(PreTrainedModel.save_pretrained).bind(model, *args, **kwargs).arguments
    del options["self"]
    folder = Path(options.pop("save_directory"))
    hub_options = options.pop("kwargs", {})
    if not model.should_save_on_this_rank(options.pop("is_main_process", True)):
        return None
    pushes = options.pop("push_to_hub", False)
    save_checkpoint(model, save, folder, **options)
    if pushes:
        hub_options |= {name: options[name] for name in ("token", "max_shard_size") if name in options}
        model.push_to_hub(hub_options.pop("repo_id", folder.name), **hub_options)
    return None


@functools.cache
def teach_every_model_to_save() -> None:
    """A quantized module may be part of a model that we never see, whose checkpoint would load as random weights."""
    theirs = PreTrainedModel.save_pretrained

    @functools.wraps(theirs)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, AcceleratedModel):  # Its own method has called this one.
            return theirs(model, *args, **kwargs)
        return _save_pretrained(model, functools.partial(theirs, model), *args, **kwargs)

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]


def swap_models(model: nn.Module) -> list[str]:
    """Selects our attention. Returns the reasons why that of some layers stays as it is."""
    if not isinstance(model, AcceleratedModel):
        copy_configs(model)
    choose_our_attention(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not isinstance(module, AcceleratedModel):
            decodes = module.config.model_type in FAMILIES and isinstance(module, GenerationMixin)
            extend_class(module, DecodingModel if decodes else AcceleratedModel)
    return [reason for reason in dict.fromkeys(why_attention_stays(model).values()) if reason]
