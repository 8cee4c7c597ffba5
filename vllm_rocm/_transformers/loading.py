"""Loads a checkpoint through `from_pretrained`, with our checks before it and our quantizer inside it."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.text import one_line
from vllm_rocm._transformers import released_folders
from vllm_rocm._transformers.configs import read_config
from vllm_rocm._transformers.folders import Folder
from vllm_rocm._transformers.linears import Int4Linear, int4_groups
from vllm_rocm._transformers.matching import Stored, match, packed_layers
from vllm_rocm._transformers.quantizer import Job, Recipe, stage
from vllm_rocm._transformers.saving import PRODUCER
from vllm_rocm._transformers.schemes import Scheme, scheme_of
from vllm_rocm._transformers.skeleton import config_of, require_small_buffers, skeletons
from vllm_rocm._transformers.stored import stored_tensors
from vllm_rocm._weights.int4 import Int4Weight

Rounding = Callable[[Tensor, int], Int4Weight]

# A norm's result reaches its largest weight times the root of its width. This leaves room for a few such in a sum.
_MAX_FP16_NORM = 2.0**14


def load(
    folder: Folder,
    dtype: torch.dtype | None,
    device: torch.device | None,
    device_map: Any = None,
    *,
    only_quantized: bool = False,
    rounding: Rounding | None = None,
) -> Any:
    """The model, not yet accelerated. With `rounding`, a dense checkpoint's layers become int4 as they arrive.

    Raises:
        ValueError: if the checkpoint is damaged or unsupported.
    """
    settings, quantization = read_config(folder)
    scheme = None if quantization is None else scheme_of(quantization)
    config = config_of(settings)
    generation_config = _generation_config(folder)
    with stored_tensors(folder) as stored:
        if scheme is None:
            scheme = released_folders.adopt(stored)
        if scheme is None and only_quantized:
            raise ValueError(
                "config.json has no quantization_config; for a dense model, use accelerate(model, int4=True)"
            )
        if scheme is not None and rounding is not None:
            raise ValueError("its weights are quantized already")
        # What we saved, or are about to, keeps its dtype.
        keeps_dtype = not isinstance(quantization, dict) or quantization.get("producer") == PRODUCER
        dtype = dtype or _default_dtype(config, stored, keeps_dtype)
        skeleton, recipes, taken = _plan(config, dtype, stored, scheme, rounding)
        model = _from_pretrained(skeleton, taken, dtype, Job(recipes, device), device_map)
    model.name_or_path = model.config.name_or_path = folder.name
    if generation_config is not None:
        model.generation_config = generation_config
    return model.requires_grad_(False)


def _plan(
    config: Any, dtype: torch.dtype, stored: Stored, scheme: Scheme | None, rounding: Rounding | None
) -> tuple[Any, dict[str, Recipe], Stored]:
    """The first of the config's models that has a place for every tensor."""
    plans = []
    errors = []
    for skeleton in skeletons(config, dtype):
        require_small_buffers(skeleton)
        left = dict(stored)
        try:
            recipes = _rounded_layers(skeleton, rounding) if scheme is None else packed_layers(skeleton, left, scheme)
            stage(skeleton, recipes)
            taken, unexpected = match(skeleton, left)
        except ValueError as error:
            errors.append(error)
            continue
        if not unexpected:
            return skeleton, recipes, taken
        plans.append((unexpected, (skeleton, recipes, taken)))
    if not plans:
        raise errors[0]
    unexpected, plan = min(plans, key=lambda each: len(each[0]))
    message = f"the model of config.json has no place for {len(unexpected)} of its tensors, such as {unexpected[0]}"
    if scheme is not None:
        raise ValueError(message)
    warnings.warn(f"vllm_rocm: {one_line(message)}", stacklevel=2)  # As transformers does for a dense model.
    return plan


def _rounded_layers(skeleton: Any, rounding: Rounding | None) -> dict[str, Recipe]:
    if rounding is None:
        return {}

    def convert(group_size: int, weight: Tensor) -> Int4Weight:
        rounded = rounding(weight, group_size)
        weight.data = weight.new_empty(0)  # transformers would hold it until it had read the next one.
        return rounded

    return {
        name: Recipe({"weight": skeleton.get_submodule(name).weight.detach()}, partial(convert, group_size))
        for name, group_size in int4_groups(skeleton).items()
    }


def _from_pretrained(skeleton: Any, tensors: Stored, dtype: torch.dtype, job: Job, device_map: Any) -> Any:
    offload_folder = None if device_map is None else tempfile.mkdtemp(prefix="vllm_rocm_offload_")
    remove_folder = partial(shutil.rmtree, offload_folder or "", ignore_errors=True)
    try:
        with torch.device("cpu"):  # transformers would take another default device for a device_map.
            model = type(skeleton).from_pretrained(
                None,
                config=skeleton.config,
                state_dict=tensors,
                dtype=dtype,
                quantization_config=job,
                device_map=device_map,
                offload_folder=offload_folder,
                use_kernels=False,
            )
        _require_shapes(model, skeleton)
    except BaseException as error:
        remove_folder()
        # transformers has logged which tensors it could not merge.
        if type(error) is RuntimeError and "above report" in str(error):
            raise ValueError("some tensors that transformers merges are missing or misshapen") from error
        raise
    if offload_folder is not None:
        weakref.finalize(model, remove_folder)
        _warn_of_resident_weights(model)
    return model


def _require_shapes(model: Any, skeleton: Any) -> None:
    """A merged tensor's shape is known only now, and not every release of transformers checks it for a quantizer."""
    blanks = dict(skeleton.named_parameters(remove_duplicate=False))
    for name, parameter in model.named_parameters():
        if parameter.shape != blanks[name].shape:
            raise ValueError(
                f"the tensors of {name} make {list(parameter.shape)}, and config.json gives it "
                f"{list(blanks[name].shape)}"
            )


def _warn_of_resident_weights(model: Any) -> None:
    places = set(map(str, getattr(model, "hf_device_map", {}).values()))
    has_gpu = bool(places - {"cpu", "disk"})
    is_offloaded = "disk" in places or (has_gpu and "cpu" in places)
    if is_offloaded and any(isinstance(module, Int4Linear) for module in model.modules()):
        message = "vllm_rocm: device_map offloads only the dense weights; int4 ones stay on the device that runs them"
        warnings.warn(message, stacklevel=2)


def _default_dtype(config: Any, stored: Stored, keeps_dtype: bool) -> torch.dtype:
    dtype = config.dtype or config.get_text_config(decoder=True).dtype
    if dtype in HALVES or (keeps_dtype and dtype == torch.float32):
        return dtype
    for tensor in stored.values():
        is_vector = len(tensor.shape) == 1 and tensor.shape[0] and tensor.dtype in (*HALVES, torch.float32)
        if is_vector and float(tensor.read().abs().max()) * tensor.shape[0] ** 0.5 > _MAX_FP16_NORM:
            return torch.bfloat16
    return torch.float16


def _generation_config(folder: Folder) -> Any:
    settings = folder.read_json("generation_config.json")
    if settings is None:
        return None
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        value = settings.get(key)
        if not all(type(each) is int for each in (value if isinstance(value, list) else [value or 0])):
            raise ValueError(f"generation_config.json's {key} is {value!r}; expected a token's number")
    try:
        return transformers.GenerationConfig.from_dict(settings)
    except Exception as error:  # A bad field raises whatever the line that first uses it does.
        raise ValueError(f"transformers refuses generation_config.json: {error}") from error
