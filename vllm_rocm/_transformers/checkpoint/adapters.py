"""The PEFT adapter that a folder may hold beside its weights. `from_pretrained` applies it, and so do we."""

import warnings
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, is_peft_available

from vllm_rocm._transformers.checkpoint.folders import Folder
from vllm_rocm._transformers.layers.linears import QuantizedLinear
from vllm_rocm._transformers.layers.slots import quantized_weights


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
    model.load_adapter(folder.name, peft_config=config)
    model.eval().requires_grad_(False)
