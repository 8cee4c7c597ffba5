"""`load_quantized`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.text import one_line
from vllm_rocm._transformers.accelerate import accelerate
from vllm_rocm._transformers.checkpoint.folders import Folder


def load_quantized(
    folder: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    *,
    device_map: str | int | torch.device | Mapping[str, Any] | None = None,
) -> Any:
    """Loads a checkpoint of int4, fp8 or MXFP4 weights. No weight is made dense.

    If the checkpoint quantizes activations or the KV cache too, they run in `dtype`, and a warning says so.

    Args:
        folder: Holds `config.json` and the safetensors files. A string that is no folder is taken as a hub name.
        dtype: Of the activations and the unquantized weights. The default is the config's if that has 16 bits, or if
            vllm_rocm saved the model. Otherwise it is bfloat16, or float16 if the dense weights are stored in that.
        device: Where the model goes. The default is torch's.
        device_map: As in `from_pretrained`, in place of `device`. It needs the accelerate library.

    Returns:
        The model of the checkpoint's own architecture, accelerated and in eval mode.

    Raises:
        FileNotFoundError: if `folder` is neither a folder nor a hub model that can be reached.
        ValueError: if the checkpoint is damaged or unsupported. The message names the cause.
        ModuleNotFoundError: without the `transformers` extra.
    """
    if dtype not in (None, *HALVES, torch.float32):
        raise ValueError(f"load_quantized: dtype is {dtype!r}; expected torch.float16, bfloat16 or float32")
    if device is not None and device_map is not None:
        raise ValueError("load_quantized: give device or device_map, not both")
    place = None if device_map is not None else torch.empty(0, device=device).device
    try:
        files = Folder(folder)
        from vllm_rocm._transformers.checkpoint.loading import load

        mapping = dict(device_map) if isinstance(device_map, Mapping) else device_map
        return accelerate(load(files, dtype, place, mapping, only_quantized=True))
    except ModuleNotFoundError as error:
        cure = "In vllm_rocm's checkout, run: pip install '.[transformers]'"
        raise ModuleNotFoundError(f"load_quantized needs {error.name}. {cure}", name=error.name) from error
    except ValueError as error:
        # The cause's own message may hold a file's raw text, so it is left out of the traceback.
        raise ValueError(one_line(f"can't load {folder}: {error}")).with_traceback(error.__traceback__) from None
