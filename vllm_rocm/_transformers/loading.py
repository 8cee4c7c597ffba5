"""Loads a checkpoint through `from_pretrained`, with our checks before it and our quantizer inside it."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

from vllm_rocm._runtime.dtypes import HALVES, dtype_name
from vllm_rocm._runtime.text import one_line
from vllm_rocm._transformers import released_folders
from vllm_rocm._transformers.configs import read_config
from vllm_rocm._transformers.folders import Folder
from vllm_rocm._transformers.matching import Stored, converted_keys, match, packed_layers
from vllm_rocm._transformers.methods import scheme_of
from vllm_rocm._transformers.quantizer import Job, Recipe, stage
from vllm_rocm._transformers.saving import PRODUCER
from vllm_rocm._transformers.schemes import Scheme
from vllm_rocm._transformers.skeleton import config_of, require_small_buffers, skeletons
from vllm_rocm._transformers.slots import Slot, formats_of, int4_groups, quantized_weights
from vllm_rocm._transformers.stored import stored_tensors
from vllm_rocm._transformers.stored_experts import packed_experts, rounded_experts
from vllm_rocm._weights.int4 import Int4Weight

Rounding = Callable[[Tensor, int], Int4Weight]

# A norm's result reaches its largest weight times the root of its width. This leaves room for a few such in a sum.
_MAX_FP16_NORM = 2.0**14

_LANGUAGE_MODELS = tree_leaves(
    [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES]
)


def load(
    folder: Folder,
    dtype: torch.dtype | None,
    device: torch.device | None,
    device_map: Any = None,
    *,
    only_quantized: bool = False,
    rounding: Rounding | None = None,
    whole: bool = False,
) -> Any:
    """The model, not yet accelerated. With `rounding`, a dense checkpoint's layers become int4 as they arrive.

    Some multimodal checkpoints load as their text model alone, unless the `whole` is asked for.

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
        dtype = dtype or _default_dtype(config, stored, keeps_dtype, scheme is not None and scheme.needs_bf16)
        skeleton, recipes, taken = _plan(skeletons(config, dtype, whole), stored, scheme, rounding)
        model = _from_pretrained(skeleton, taken, dtype, Job(recipes, device), device_map)
    if scheme is not None:
        _warn_of_unquantized_values(scheme, stored.keys() - taken.keys(), dtype)
    if rounding is not None:
        # These are the layers that transformers had to split or merge first.
        for name, group_size in int4_groups(model).items():
            slot = Slot.named(model, name)
            slot.install(rounding(slot.matrix(), group_size))
    model.name_or_path = model.config.name_or_path = folder.name
    if generation_config is not None:
        model.generation_config = generation_config
    return model.requires_grad_(False)


def _plan(
    candidates: Iterable[Any], stored: Stored, scheme: Scheme | None, rounding: Rounding | None
) -> tuple[Any, dict[str, Recipe], Stored]:
    """The first of the config's models that has a place for every tensor."""
    plans = []
    errors = []
    for skeleton in candidates:
        require_small_buffers(skeleton)
        left = dict(stored)
        try:
            if scheme is None:
                recipes = _rounded_layers(skeleton, left, rounding)
            else:
                recipes = packed_experts(skeleton, left, scheme)
                recipes |= packed_layers(skeleton, left, scheme)
            stage(skeleton, recipes)
            taken, unexpected = match(skeleton, left)
        except ValueError as error:
            errors.append(_other_architecture(skeleton) or error)
            continue
        unexpected = [name for name in unexpected if scheme is None or not scheme.calibrated_by(name)]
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


def _other_architecture(skeleton: Any) -> ValueError | None:
    """The tensors of a classifier or of an encoder and decoder don't fit, and are not damaged."""
    for name in map(str, skeleton.config.architectures or ()):
        if name not in (*_LANGUAGE_MODELS, type(skeleton).__name__) and isinstance(
            getattr(transformers, name, None), type
        ):
            return ValueError(f"its architecture is {name}, which is unsupported; expected a causal language model")
    return None


def _rounded_layers(skeleton: Any, stored: Stored, rounding: Rounding | None) -> dict[str, Recipe]:
    if rounding is None:
        return {}

    def convert(group_size: int, weight: Tensor) -> Int4Weight:
        rounded = rounding(weight, group_size)
        weight.data = weight.new_empty(0)  # transformers would hold it until it had read the next one.
        return rounded

    converts = {name: partial(convert, group_size) for name, group_size in int4_groups(skeleton).items()}
    recipes = rounded_experts(skeleton, stored, converts)
    converted = converted_keys(skeleton, stored)
    for name in converts:
        slot = Slot.named(skeleton, name)
        if not slot.holds_experts and f"{name}.weight" not in converted:
            recipes[name] = Recipe({"weight": slot.matrix()}, converts[name])
    return recipes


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
    if is_offloaded and (formats := formats_of(quantized_weights(model).values())):
        message = f"device_map offloads only the dense weights; {formats} ones stay on the device that runs them"
        warnings.warn(f"vllm_rocm: {message}", stacklevel=2)


def _warn_of_unquantized_values(scheme: Scheme, unread: Iterable[str], dtype: torch.dtype) -> None:
    """Some writers store scales for the KV cache, and leave it out of the settings."""
    if values := {*(scheme.also_quantized or ()), *filter(None, map(scheme.calibrated_by, unread))}:
        message = (
            f"the checkpoint quantizes its {' and '.join(sorted(values, key=str.lower))} too. Only the weights stay "
            f"quantized here, and the rest runs at {8 * dtype.itemsize} bits, in {dtype_name(dtype)}"
        )
        warnings.warn(f"vllm_rocm: {message}", stacklevel=4)


def _default_dtype(config: Any, stored: Stored, keeps_dtype: bool, needs_bf16: bool) -> torch.dtype:
    dtype = config.dtype or config.get_text_config(decoder=True).dtype
    if dtype in HALVES or (keeps_dtype and dtype == torch.float32):
        return dtype
    for tensor in stored.values():
        is_vector = len(tensor.shape) == 1 and tensor.shape[0] and tensor.dtype in (*HALVES, torch.float32)
        if is_vector and float(tensor.read().abs().max()) * tensor.shape[0] ** 0.5 > _MAX_FP16_NORM:
            return torch.bfloat16
    return torch.bfloat16 if needs_bf16 else torch.float16


def _generation_config(folder: Folder) -> Any:
    settings = folder.read_json("generation_config.json")
    if settings is None:
        return None
    # transformers would stumble over these only in the middle of a call.
    defaults = transformers.GenerationConfig._get_default_generation_params()
    for key, value in settings.items():
        leaves = [leaf for leaf in tree_leaves(value) if leaf is not None]
        if key.endswith(("_token_id", "_ids", "suppress_tokens")) and any(type(leaf) is not int for leaf in leaves):
            raise ValueError(f"generation_config.json's {key} is {value!r}; expected a token's number")
        is_number = type(defaults.get(key)) in (int, float) or key.endswith(("_new_tokens", "_p", "_time"))
        if is_number and not isinstance(value, int | float | None):
            raise ValueError(f"generation_config.json's {key} is {value!r}; expected a number")
    try:
        return transformers.GenerationConfig.from_dict(settings)
    except Exception as error:  # A bad field raises whatever the line that first uses it does.
        raise ValueError(f"transformers refuses generation_config.json: {error}") from error
