"""The parts of the model that a config describes, for the commands that need no weights."""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from vllm_rocm._transformers import llama_style
from vllm_rocm._transformers.accelerate import swap_layers
from vllm_rocm._transformers.configs import Config
from vllm_rocm._transformers.coverage import Part, parts_of
from vllm_rocm._transformers.linears import fitting_group, install_int4, int4_bytes, untied_linears
from vllm_rocm._transformers.schemes import scheme_of
from vllm_rocm._weights.int4 import Int4Tensors, Int4Weight

# From a linear layer's name, m and k to its int4 group size, or 0 if it is dense.
GroupRule = Callable[[str, int, int], int]


class Inventory(NamedTuple):
    parts: list[Part]
    notices: list[str]


def inventory(config: Config, group: int, context: int) -> Inventory:
    """A `group` above 0 makes the linear layers int4, whatever the config says.

    Raises:
        ValueError: if the config is damaged, or its model can't be known.
    """
    notices = []
    try:
        group_of = _group_rule(config.quantization, group)
    except ValueError as error:
        notices.append(f"{error}. The layers are given as they are in the 16-bit model")
        group_of = _group_rule(None, 0)
    settings = config.model
    text = settings.get("text_config")
    flat = settings | (text if isinstance(text, dict) else {})
    flat.pop("text_config", None)
    kind = flat.get("model_type")
    if kind is not None and importlib.util.find_spec("transformers"):
        from vllm_rocm._transformers.skeleton import is_known

        for each in (settings, flat):
            if is_known(each.get("model_type")):
                return Inventory(_real_parts(each, group_of, context, quantizes_experts=not group), notices)
        notices.append(f"transformers does not know the model_type {kind!r}, so the model is taken to be Llama-style")
    elif kind is not None and kind not in llama_style.MODEL_TYPES:
        raise ValueError(
            f"the model_type {kind!r} is not Llama-style, so its layers can't be known without transformers. "
            "In vllm_rocm's checkout, run: pip install '.[transformers]'"
        )
    return Inventory(llama_style.parts(flat, group_of, context), notices)


def _group_rule(quantization: object, group: int) -> GroupRule:
    if group or quantization is None:
        return lambda _, m, k: fitting_group(k, group)
    scheme = scheme_of(quantization)

    def stored_group(name: str, m: int, k: int) -> int:
        size = scheme.group_size_of(name)
        size = k if size == -1 else size
        # The writers of these formats skip a layer that does not pack into whole words and groups.
        return size if size and m % 8 == k % 8 == k % size == 0 else 0

    return stored_group


def _real_parts(settings: dict[str, Any], group_of: GroupRule, context: int, quantizes_experts: bool) -> list[Part]:
    from vllm_rocm._transformers.attention_parts import attention_parts
    from vllm_rocm._transformers.skeleton import config_of, skeletons

    model = next(skeletons(config_of(settings), torch.bfloat16))
    for name, layer in untied_linears(model).items():
        if group := group_of(name, *layer.weight.shape):
            install_int4(layer, _blank_int4(name, layer, group))
    swap_layers(model)
    parts = list(parts_of(model))
    if quantizes_experts:
        parts = [_as_stored(part, group_of) for part in parts]
    return [*parts, *attention_parts(model, context)]


def _blank_int4(name: str, layer: nn.Linear, group: int) -> Int4Weight:
    m, k = layer.weight.shape
    packed = torch.empty(m, k // 8, dtype=torch.int32, device="meta")
    scales = layer.weight.new_empty(m, k // group)
    try:
        return Int4Weight(Int4Tensors(packed, scales, packed.new_empty(-(-m // 8), k // group), None))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _as_stored(part: Part, group_of: GroupRule) -> Part:
    """The model stacks its experts in 16 bits, and a checkpoint quantizes each as a layer of its own."""
    any_size = 1 << 12
    group = group_of(f"{part.name}.0.down_proj", any_size, any_size) if part.name.endswith("experts") else 0
    return dataclasses.replace(part, token_bytes=part.token_bytes / 2 * int4_bytes(group)) if group else part
