"""Our transformers quantizer. It is registered under a name that no checkpoint has, so only `load` selects it."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import WeightConverter
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils.quantization_config import QuantizationConfigMixin

from vllm_rocm._transformers.experts import take_over
from vllm_rocm._transformers.slots import GROUP_SIZES, Slot
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.spec import int4_spec

_METHOD = "vllm_rocm"
# None of transformers' patterns for converting experts matches these.
_HOLDERS = {"gate_up_proj": "staged_first", "down_proj": "staged_second"}
_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


class Recipe(NamedTuple):
    """How one layer becomes quantized. `convert` takes by name the tensors that `parts` describes."""

    parts: dict[str, Tensor]
    convert: Callable[..., QuantizedWeight]

    def converted(self, name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        try:
            return self.convert(**tensors)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


class _Staged(nn.Module):
    """It holds a weight's tensors as they arrive, and converts them with the last, so none is held for long."""

    _pending: tuple[str, Recipe, Slot]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name not in self._buffers or any(part.is_meta for part in self.buffers()):
            return
        slot_name, recipe, slot = self._pending
        del self._pending
        held: Any = self._buffers
        weight = recipe.converted(slot_name, {part: held.pop(part) for part in recipe.parts})
        weight.__dict__["_is_hf_initialized"] = True  # Or a parent would try to fill it with random values.
        if slot.holds_experts:
            delattr(slot.module, _HOLDERS[slot.attribute])
        slot.install(weight)


class _StagedLinear(_Staged, nn.Linear):
    pass


def staged_name(experts: str, projection: str) -> str:
    """The name under which a projection of the experts takes its tensors."""
    return f"{experts}.{_HOLDERS[projection]}"


def _stage_one(model: Any, name: str, recipe: Recipe) -> None:
    parent, _, last = name.rpartition(".")
    projection = next((projection for projection, holder in _HOLDERS.items() if holder == last), None)
    slot_name = name if projection is None else f"{parent}.{projection}"
    slot = Slot.named(model, slot_name)
    holder = slot.module
    if slot.holds_experts:
        take_over(slot.module)
        holder = nn.Module()
        slot.module.add_module(last, holder)
    delattr(slot.module, slot.attribute)
    for part, blank in recipe.parts.items():
        holder.register_buffer(part, blank)
    holder._pending = slot_name, recipe, slot
    holder.__class__ = _Staged if slot.holds_experts else _StagedLinear


def separate_experts(model: Any, names: Iterable[str]) -> None:
    """Replaces each of these modules with transformers' own list of its experts, whose layers are `nn.Linear`s."""
    for name in names:
        kind = MODULES_TO_PATCH_FOR_QUANTIZATION[type(model.get_submodule(name)).__name__]["module_name"]
        with torch.device("meta"):
            experts = kind(model.config.get_text_config())
        model.set_submodule(name, experts.to(model.config.dtype))


def stage(model: Any, recipes: dict[str, Recipe]) -> None:
    """Gives each layer the keys that the checkpoint has for it. They are buffers, which are never offloaded."""
    for name, recipe in recipes.items():
        _stage_one(model, name, recipe)
    # A head with packed tensors of its own no longer shares the embedding's.
    ties = model.all_tied_weights_keys
    for target in [t for t, source in ties.items() if any(k.removesuffix(".weight") in recipes for k in (t, source))]:
        del ties[target]
        model.config.tie_word_embeddings = False
        model.config.get_text_config(decoder=True).tie_word_embeddings = False


def only_unpads(step: Any) -> bool:
    """Whether this step of a conversion leaves alone a weight that has the model's shape already."""
    return type(step).__name__.endswith("UnpadVocab")


def _is_dense(part: str, blank: Tensor) -> bool:
    """A weight that is about to be rounded has the name that fp8 codes have."""
    return part == "weight" and blank.itemsize > 1


def _unpacked_keys(model: nn.Module, patterns: Iterable[str]) -> set[str]:
    """transformers casts to fp32 whatever these patterns match, which would destroy codes."""
    matcher = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
    staged = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, _Staged))
    buffers = ((name, part, blank) for name, layer in staged for part, blank in layer.named_buffers())
    packed = {f"{name}.{part}" for name, part, blank in buffers if not _is_dense(part, blank)}
    keys = {key for key in model.state_dict() if matcher.search(key)}
    return keys - packed if keys & packed else set(patterns)


class Job(QuantizationConfigMixin):
    """What `from_pretrained` is given as its `quantization_config`."""

    def __init__(self, recipes: dict[str, Recipe], separated: list[str], device: torch.device | None) -> None:
        self.quant_method = _METHOD
        self.recipes = recipes
        self.separated = separated
        self.device = device

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def __deepcopy__(self, memo: object) -> "Job":
        return self


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        # from_pretrained takes a device only with the accelerate library. A quantizer may name one without it.
        device = self.quantization_config.device
        return device_map if device is None else {"": device}

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        layer, _, part = param_name.rpartition(".")
        is_rounded = _is_dense(part, param) and layer in self.quantization_config.recipes
        return int4_spec(min(GROUP_SIZES)).bytes_per_weight() if is_rounded else param.element_size()

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> Any:
        def would_unpad_codes(conversion: Any) -> bool:
            unpads = isinstance(conversion, WeightConverter) and all(map(only_unpads, conversion.operations))
            return unpads and conversion.target_patterns[0].removesuffix(".weight") in self.quantization_config.recipes

        kept = [each for each in weight_conversions if not would_unpad_codes(each)]
        return super().update_weight_conversions(kept, *args, **kwargs)

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        separate_experts(model, self.quantization_config.separated)
        stage(model, self.quantization_config.recipes)
        self._fp32_patterns = {name: model.__dict__[name] for name in _FP32_LISTS if model.__dict__.get(name)}
        model.__dict__.update({name: _unpacked_keys(model, each) for name, each in self._fp32_patterns.items()})

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leaves the model as `accelerate(model, int4=True)` would have made it."""
        model.__dict__.update(self._fp32_patterns)
        for holder in (model, model.config):
            for name in ("hf_quantizer", "is_quantized", "quantization_method", "quantization_config"):
                holder.__dict__.pop(name, None)
        for module in model.modules():
            if isinstance(module, QuantizedWeight):
                module.__dict__.pop("_is_hf_initialized", None)
