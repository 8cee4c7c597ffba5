"""The PEFT adapter that a folder may hold beside its weights. `from_pretrained` applies it, and so do we."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, is_peft_available

from vllm_rocm._transformers.checkpoint.folders import Folder
from vllm_rocm._transformers.layers.linears import QuantizedLinear
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

# The key of a layer's whole weight, or of some of its rows, in an adapter's file.
_REPLACEMENT = re.compile(r"(?:base_model\.model\.)?(.+?)\.(?:(?:base_layer\.)?weight|token_adapter\..+)")


def apply_adapter(model: Any, folder: Folder) -> None:
    """Raises ValueError for an adapter that must compute with a quantized weight."""
    if folder.find(ADAPTER_CONFIG_NAME) is None:
        return
    if not is_peft_available():
        warnings.warn("vllm_rocm: the folder's adapter is not applied, because peft is not installed", stacklevel=3)
        return
    import peft

    config: Any = peft.PeftConfig.from_pretrained(folder.name)
    config.inference_mode = True
    if quantized_weights(model):
        if not isinstance(config, peft.LoraConfig) or config.use_dora or config.target_parameters:
            raise ValueError("its adapter is not plain LoRA on linear layers, which is unsupported on quantized ones")
        config._register_custom_module({QuantizedLinear: peft.tuners.lora.Linear})
        _make_replaced_layers_dense(model, peft.load_peft_weights(folder.name, device="cpu"))
    model.load_adapter(folder.name, peft_config=config)
    model.eval().requires_grad_(False)


def _make_replaced_layers_dense(model: Any, keys: Iterable[str]) -> None:
    """A quantized layer has no place for the weight that was trained for it, so transformers would skip that."""
    weights = quantized_weights(model)
    layers = {found[1] for found in map(_REPLACEMENT.fullmatch, keys) if found}
    for weight in {weights[name] for name in layers & weights.keys()}:
        first, *tied = (Slot.named(model, name) for name, each in weights.items() if each is weight)
        first.install_dense(weight._dense(model.dtype))
        for slot in tied:
            slot.install_dense(first.weight)
            slot.module.weight = first.weight  # Installing makes a new parameter.
