"""Selects our attention in a model's configs, and takes that back."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from vllm_rocm._transformers.attention.interface import OUR_NAMES, bind, why_not_stock
from vllm_rocm._transformers.attention.previous import interface_caller
from vllm_rocm._transformers.layers.stock_code import methods_of, names_in

_PREVIOUS_NAMES = {ours: previous for previous, ours in OUR_NAMES.items()}


def is_attention_layer(module: nn.Module) -> bool:
    has_config = isinstance(getattr(module, "config", None), PreTrainedConfig)
    return has_config and not isinstance(module, PreTrainedModel) and interface_caller(type(module)) is not None


def choose_our_attention(model: nn.Module) -> None:
    """The model must own its configs."""
    for config, holders in _configs(model):
        if any(map(is_attention_layer, holders)) and not _why_config_stays(config, holders):
            previous = previous_name(config)
            for layer in filter(is_attention_layer, holders):
                bind(layer, previous)
            _set_name(config, OUR_NAMES[previous])


def restore_attention(model: nn.Module) -> bool:
    """Returns whether any attention was ours."""
    ours = [config for config, _ in _configs(model) if config._attn_implementation in _PREVIOUS_NAMES]
    for config in ours:
        _set_name(config, previous_name(config))
    return bool(ours)


def why_attention_stays(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each attention layer of an accelerated model, why no call of it can reach our kernel."""
    reasons = {}
    for config, holders in _configs(model):
        layers = list(filter(is_attention_layer, holders))
        reason = _why_config_stays(config, holders) if layers else None
        for layer in layers:
            reasons[layer] = reason or why_not_stock(bind(layer, previous_name(config)))
    for module in filter(_is_named_attention, model.modules()):
        inner = [each for each in module.modules() if each is not module]
        if module not in reasons and not any(each in reasons or _is_named_attention(each) for each in inner):
            reasons[module] = f"{type(module).__name__} does not use transformers' AttentionInterface"
    return reasons


def _is_named_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")


def copy_configs(model: nn.Module) -> None:
    """Two models that were built from one config share it. One memo keeps the copies linked as the originals are."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in module.__dict__.items():
            if isinstance(value, PreTrainedConfig):
                module.__dict__[name] = copy.deepcopy(value, memo)


def _configs(model: nn.Module) -> Iterator[tuple[Any, list[nn.Module]]]:
    holders: dict[int, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if isinstance(getattr(module, "config", None), PreTrainedConfig):
            holders[id(module.config)].append(module)
    return ((modules[0].config, modules) for modules in holders.values())


def previous_name(config: Any) -> Any:
    return _PREVIOUS_NAMES.get(config._attn_implementation, config._attn_implementation)


def _set_name(config: Any, name: str) -> None:
    """In this form, the configs inside it keep theirs. A subclass's setter may not know the form."""
    vars(PreTrainedConfig)["_attn_implementation"].fset(config, {"": name})


def _why_config_stays(config: Any, holders: list[nn.Module]) -> str | None:
    previous = previous_name(config)
    if previous not in OUR_NAMES:
        return f"the model's attention is {previous}, not sdpa or eager"
    if config.output_attentions:
        return "the config asks for the attention weights"
    for kind in {type(module) for module in holders}:
        if _tests_for_name(kind, config, previous):
            return f"{kind.__name__} behaves differently unless its attention is named {previous}"
    for layer in filter(is_attention_layer, holders):
        if previous == "eager" and bind(layer, previous).site.eager_name is None:
            return f"{type(layer).__name__} has an eager function that could not be found"
    return None


def _tests_for_name(kind: type, config: Any, name: str) -> bool:
    for method in methods_of(kind, PreTrainedModel):
        # Gemma 4's tests for it only where a mask was skipped, which `build_mask` then does not do.
        if method.__name__ == "_maybe_slice_kv_shared_inputs" and hasattr(config, "num_kv_shared_layers"):
            continue
        constants = (c if isinstance(c, tuple | frozenset) else (c,) for c in method.__code__.co_consts)
        if "_attn_implementation" in names_in(method) and any(name in group for group in constants):
            return True
    return False
