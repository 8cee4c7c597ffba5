"""The methods of a transformers model that must know of our layers."""

import functools
import inspect
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from vllm_rocm import _plan
from vllm_rocm._pickles import pickled_as
from vllm_rocm._transformers.attention.choice import (
    choose_our_attention,
    copy_configs,
    restore_attention,
    why_attention_stays,
)
from vllm_rocm._transformers.checkpoint.saving import Save, save_checkpoint
from vllm_rocm._transformers.generate.entry import FusedGenerationMixin, why_not_fused
from vllm_rocm._transformers.generate.families import FAMILIES
from vllm_rocm._transformers.layers.classes import Subclassed, extend_class
from vllm_rocm._transformers.layers.rounding import is_rounded_table, table_made_dense
from vllm_rocm._transformers.layers.slots import QUANTIZED_LAYERS, formats_of, quantized_weights
from vllm_rocm._transformers.layers.tables import per_layer_embedding
from vllm_rocm._transformers.layers.ties import tie_weights
from vllm_rocm._transformers.settings import IS_FROM_GGUF, KEPT_BY_GENERATE, KV_CACHE, forget_decoder

_REASON_GIVEN = "_vllm_rocm_why_not_fused"


@pickled_as("AcceleratedModel")
class AcceleratedModel(Subclassed):
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _save_pretrained(self, super().save_pretrained, *args, **kwargs)  # type: ignore[misc]

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        table = getattr(self.get_input_embeddings(), "weight", None)
        per_layer: Any = per_layer_embedding(self)
        resizable = [each for each in (table, getattr(per_layer, "weight", None)) if is_rounded_table(each)]
        layers = {
            "head": self.get_output_embeddings(),
            "table": self.get_input_embeddings(),
            "layers' table": per_layer,
        }
        for role, layer in layers.items():
            if isinstance(layer, QUANTIZED_LAYERS) and layer.weight not in resizable:
                raise ValueError(
                    f"can't resize the embeddings: the {role} is {formats_of([layer.weight])}. Resize the model before "
                    "quantizing it"
                )
        with table_made_dense(self):
            return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]

    def tie_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        return tie_weights(self, super().tie_weights, *args, **kwargs)  # type: ignore[misc]

    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        if restore_attention(self):
            message = "vllm_rocm: continuous batching needs transformers' own attention, so the model has it again"
            warnings.warn(message, stacklevel=2)
        return super().init_continuous_batching(*args, **kwargs)  # type: ignore[misc]


@pickled_as("DecodingModel")
class DecodingModel(AcceleratedModel):
    """A model that can generate."""

    _after = (FusedGenerationMixin,)

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A model that leaves its card must leave no memory there."""
        forget_decoder(self)
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def __getstate__(self: Any) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name not in KEPT_BY_GENERATE}


@pickled_as("GgufModel")
class GgufModel(DecodingModel):
    """It is the text model alone, whose own code would pass over an image in silence."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_images(kwargs)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def _validate_model_kwargs(self: Any, model_kwargs: dict[str, Any]) -> None:
        _refuse_images(model_kwargs)
        super()._validate_model_kwargs(model_kwargs)  # type: ignore[misc]

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self, "_hf_peft_config_loaded", False):  # With an adapter, transformers saves that alone.
            raise ValueError(
                "can't save a model from a GGUF file: no safetensors checkpoint holds its block types without loss. "
                "Keep the file that it came from"
            )
        return super().save_pretrained(*args, **kwargs)


def _refuse_images(inputs: dict[str, Any]) -> None:
    for name in ("pixel_values", "pixel_values_videos", "mm_encoder_outputs"):
        if inputs.get(name) is not None:
            raise ValueError(f"{name} was given, and images are unsupported for a model from a GGUF file")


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


def choose_kv_cache(model: nn.Module, kv_cache: str) -> str | None:
    """Returns a notice, if some of the model's keys stay in 16 bits all the same."""
    decoding: list[Any] = [module for module in model.modules() if isinstance(module, DecodingModel)]
    for module in decoding:
        vars(module)[KV_CACHE] = kv_cache
    if kv_cache == "auto":
        return None
    if not any(module.config.model_type in FAMILIES for module in decoding):
        return "the cache stays in 16 bits: only the fused decoder has int8, and it does not know this model"
    if any(getattr(module.config, "kv_lora_rank", None) for module in decoding):
        return "the cache stays in 16 bits: latent attention keeps its latents as they are"
    layers = (each for module in decoding for name, each in module.named_modules() if name.endswith(".self_attn"))
    if (largest := max((getattr(layer, "head_dim", 0) for layer in layers), default=0)) > _plan.MAX_INT8_HEAD:
        return f"the layers with heads of {largest} keep 16 bits, and those with up to {_plan.MAX_INT8_HEAD} take int8"
    return None


def new_reason_for_not_fusing(model: nn.Module) -> str | None:
    """Why its outermost model that generates won't take the fused decoder, unless the last call gave that reason."""
    decoding = next((module for module in model.modules() if isinstance(module, DecodingModel)), None)
    if decoding is None:
        return None
    given = vars(decoding).get(_REASON_GIVEN)
    reason = vars(decoding)[_REASON_GIVEN] = why_not_fused(decoding)
    return None if reason == given else reason


def swap_models(model: nn.Module) -> list[str]:
    """Selects our attention. Returns the reasons why that of some layers stays as it is."""
    if not isinstance(model, AcceleratedModel):
        copy_configs(model)
    choose_our_attention(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not isinstance(module, AcceleratedModel):
            ours = DecodingModel if isinstance(module, GenerationMixin) else AcceleratedModel
            extend_class(module, GgufModel if vars(module).pop(IS_FROM_GGUF, False) else ours)
    return [reason for reason in dict.fromkeys(why_attention_stays(model).values()) if reason]
