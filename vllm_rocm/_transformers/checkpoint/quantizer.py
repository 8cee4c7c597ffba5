"""Our transformers quantizer. It is registered under a name that no checkpoint has, so only `load` selects it.

`from_pretrained` sees a placeholder for each quantized weight. When it has put that on its device, our conversion reads
the weight's tensors onto the same device, and installs the weight. So no stored tensor is held for long.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils.quantization_config import QuantizationConfigMixin

from vllm_rocm._transformers.checkpoint.stored import Stored
from vllm_rocm._transformers.layers.embeddings import prepare_embedding
from vllm_rocm._transformers.layers.experts import take_over
from vllm_rocm._transformers.layers.slots import GROUP_SIZES, Slot, quantized_weights
from vllm_rocm._transformers.layers.ties import layer_ties
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.spec import int4_spec

_METHOD = "vllm_rocm"
# None of transformers' patterns for converting experts matches these.
_HOLDERS = {"gate_up_proj": "staged_first", "down_proj": "staged_second"}


class Recipe(NamedTuple):
    """How one layer becomes quantized. `convert` takes by name the tensors that `parts` describes."""

    parts: dict[str, Tensor]
    convert: Callable[..., QuantizedWeight]

    def converted(self, name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        try:
            return self.convert(**tensors)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def nbytes(self) -> float:
        """Of the result. A dense weight that is to be rounded has the name that fp8 codes have."""
        weight = self.parts.get("weight")
        if weight is not None and weight.is_floating_point() and weight.itemsize > 1:
            return int4_spec(min(GROUP_SIZES)).nbytes(weight.numel() // weight.shape[-1], weight.shape[-1])
        return sum(part.nbytes for part in self.parts.values())


def staged_name(experts: str, projection: str) -> str:
    """The name under which a projection of the experts takes its tensors."""
    return f"{experts}.{_HOLDERS[projection]}"


def placeholder() -> Tensor:
    return torch.zeros(1, device="cpu")


def _slot_name(name: str) -> str:
    parent, _, last = name.rpartition(".")
    return next((f"{parent}.{projection}" for projection, holder in _HOLDERS.items() if holder == last), name)


def separate_experts(model: Any, names: Iterable[str]) -> None:
    """Replaces each of these modules with transformers' own list of its experts, whose layers are `nn.Linear`s."""
    for name in names:
        kind = MODULES_TO_PATCH_FOR_QUANTIZATION[type(model.get_submodule(name)).__name__]["module_name"]
        with torch.device("meta"):
            experts = kind(model.config.get_text_config())
        model.set_submodule(name, experts.to(model.config.dtype))


def leave_out(model: Any, names: Iterable[str]) -> None:
    """Replaces each of these modules with one that has nothing to load, to place or to fill with random values."""
    for name in names:
        model.set_submodule(name, nn.Identity())


def stage(model: Any, recipes: Mapping[str, Recipe], parts: Mapping[str, Tensor] | None = None) -> dict[str, str]:
    """Gives each of these layers the keys of its parts, or of `parts`, in place of its weight.

    Returns the ties between layers with one recipe. The model does not declare them while it loads.
    """
    for name, recipe in recipes.items():
        slot = Slot.named(model, _slot_name(name))
        if slot.holds_experts:
            take_over(slot.module)
            slot.module.add_module(_HOLDERS[slot.attribute], nn.Module())
        elif slot.is_embedding:
            prepare_embedding(slot.module)
        delattr(slot.module, slot.attribute)
        for part, blank in (parts or recipe.parts).items():
            model.get_submodule(name).register_parameter(part, nn.Parameter(blank, requires_grad=False))
    shared = {}
    for target, source in layer_ties(model).items():
        if target not in recipes and source not in recipes:
            continue
        del model.all_tied_weights_keys[f"{target}.weight"]
        if recipes.get(target) is recipes.get(source):
            shared[f"{target}.weight"] = f"{source}.weight"
        else:  # A head with tensors of its own no longer shares the embedding's.
            model.config.tie_word_embeddings = False
            model.config.get_text_config(decoder=True).tie_word_embeddings = False
    return shared


class LoadConfig(QuantizationConfigMixin):
    """What `from_pretrained` is given as its `quantization_config`. `sources` has the tensors of each recipe."""

    def __init__(
        self, recipes: dict[str, Recipe], sources: dict[str, Stored], separated: list[str],
        host_embeddings: dict[str, nn.Module], device: torch.device | None,
    ) -> None:  # fmt: skip
        self.quant_method = _METHOD
        self.recipes = recipes
        self.sources = sources
        self.separated = separated
        self.host_embeddings = host_embeddings
        self.device = device
        self.converted: dict[tuple[int, torch.device], QuantizedWeight] = {}  # By the id of the recipe.

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def __deepcopy__(self, memo: object) -> "LoadConfig":
        return self


class ConversionStopped(BaseException):
    """Carries its cause out of `from_pretrained`, which would log an Exception, read on, and then raise another."""


class _InstallWeight(ConversionOps):
    def __init__(self, config: LoadConfig) -> None:
        self._config = config

    def convert(self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        ((key, arrived),) = input_dict.items()
        device = (arrived[0] if isinstance(arrived, list) else arrived).device
        try:
            self._install(model, key.removesuffix(".weight"), device)
        except Exception as error:
            raise ConversionStopped from error
        missing_keys.discard(key)
        return {}

    def _install(self, model: Any, name: str, device: torch.device) -> None:
        recipe = self._config.recipes[name]
        # Tied layers have one recipe, and share its weight unless a device_map parts them.
        if (weight := self._config.converted.get((id(recipe), device))) is None:
            sources = self._config.sources[name]
            tensors = {part: sources[part][...].to(device, blank.dtype) for part, blank in recipe.parts.items()}
            weight = self._config.converted[id(recipe), device] = recipe.converted(_slot_name(name), tensors)
        weight.__dict__["_is_hf_initialized"] = True  # Or a parent would try to fill it with random values.
        slot = Slot.named(model, _slot_name(name))
        if slot.holds_experts:
            delattr(slot.module, _HOLDERS[slot.attribute])
        slot.install(weight)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        # from_pretrained takes a device only with the accelerate library. A quantizer may name one without it.
        device = self.quantization_config.device
        return device_map if device is None else {"": device}

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        layer, _, part = param_name.rpartition(".")
        return part == "weight" and layer in self.quantization_config.recipes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """A placeholder's one element stands for the whole weight."""
        if self.param_needs_quantization(model, param_name):
            return self.quantization_config.recipes[param_name.removesuffix(".weight")].nbytes()
        return param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _InstallWeight(self.quantization_config)

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        separate_experts(model, self.quantization_config.separated)
        leave_out(model, self.quantization_config.host_embeddings)
        self._shared = stage(model, self.quantization_config.recipes, {"weight": placeholder().to("meta")})

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leaves the model as `accelerate(model, int4=True)` would have made it."""
        if missed := set(map(_slot_name, self.quantization_config.recipes)) - quantized_weights(model).keys():
            raise ValueError(f"transformers gives the tensors of {min(missed)} another place, which is unsupported")
        model.all_tied_weights_keys |= self._shared
        self.quantization_config.converted.clear()
        for holder in (model, model.config):
            for name in ("hf_quantizer", "is_quantized", "quantization_method", "quantization_config"):
                holder.__dict__.pop(name, None)
        for module in model.modules():
            if isinstance(module, QuantizedWeight):
                module.__dict__.pop("_is_hf_initialized", None)
