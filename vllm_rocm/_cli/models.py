"""Loads the model that a command names."""

from typing import Any

import torch

from vllm_rocm._transformers.checkpoint.adapters import apply_adapter
from vllm_rocm._transformers.checkpoint.configs import read_config
from vllm_rocm._transformers.checkpoint.folders import Folder
from vllm_rocm._transformers.checkpoint.loading import Rounding, load
from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.gguf.loading import load_gguf
from vllm_rocm._transformers.gguf.locations import is_gguf


def files_of(name: str, gguf_file: str | None = None) -> GgufFile | Folder:
    return GgufFile(name, gguf_file) if is_gguf(name, gguf_file) else Folder(name)


def load_language_model(
    files: GgufFile | Folder, dtype: torch.dtype | None, device: torch.device, int4: bool, *, unpacks_gguf: bool = False
) -> Any:
    """The model is not yet on our kernels."""
    if isinstance(files, GgufFile):
        if int4:
            raise ValueError("a GGUF model runs in the types that it has; leave out --int4")
        return load_gguf(files, dtype or torch.bfloat16, device, dense=unpacks_gguf)
    if int4 and read_config(files).quantization is not None:
        raise ValueError("its weights are quantized already; leave out --int4")
    model = load(files, dtype, device, rounding=Rounding() if int4 else None)
    if not model.can_generate() or model.config.is_encoder_decoder:
        name = type(model).__name__
        raise ValueError(f"its architecture is {name}, which is unsupported; expected a causal language model")
    apply_adapter(model, files)
    return model
