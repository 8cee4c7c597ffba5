"""The methods of a transformers model that must know of our layers."""

import warnings
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from vllm_rocm._transformers.attention_choice import (
    choose_our_attention,
    copy_configs,
    restore_attention,
    why_attention_stays,
)
from vllm_rocm._transformers.classes import Subclassed, extend_class
from vllm_rocm._transformers.configs import SIDE_FILES
from vllm_rocm._transformers.linears import Int4Linear
from vllm_rocm._transformers.saving import to_compressed_tensors, would_be_converted


class AcceleratedModel(Subclassed):
    def save_pretrained(
        self: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        save = super().save_pretrained  # type: ignore[misc]
        in_place = kwargs.pop("_in_place", False)
        has_int4 = any(isinstance(module, Int4Linear) for module in self.modules())
        # With an adapter loaded, transformers saves the adapter alone.
        if not has_int4 or getattr(self, "_hf_peft_config_loaded", False):
            return save(save_directory, is_main_process, state_dict, *args, **kwargs)
        for file in SIDE_FILES:
            if Path(save_directory, file).exists():
                raise ValueError(f"can't save to {save_directory}: its {file} describes another checkpoint")
        state = dict(self.state_dict() if state_dict is None else state_dict)
        settings = to_compressed_tensors(self, state, in_place)
        if would_be_converted(self, (key.removesuffix("_packed") for key in state if key.endswith(".weight_packed"))):
            kwargs["save_original_format"] = False
        self.config.quantization_config = settings
        try:
            return save(save_directory, is_main_process, state, *args, **kwargs)
        finally:
            del self.config.quantization_config

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.get_output_embeddings(), Int4Linear):
            raise ValueError("can't resize the embeddings: the head is int4. Resize the model before quantizing it")
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]

    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        if restore_attention(self):
            message = "vllm_rocm: continuous batching needs transformers' own attention, so the model has it again"
            warnings.warn(message, stacklevel=2)
        return super().init_continuous_batching(*args, **kwargs)  # type: ignore[misc]


def swap_models(model: nn.Module) -> list[str]:
    """Selects our attention. Returns the reasons why that of some layers stays as it is."""
    if not isinstance(model, AcceleratedModel):
        copy_configs(model)
    choose_our_attention(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not isinstance(module, AcceleratedModel):
            extend_class(module, AcceleratedModel)
    return [reason for reason in dict.fromkeys(why_attention_stays(model).values()) if reason]
