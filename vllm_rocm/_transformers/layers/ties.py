"""Weights that a transformers model declares tied, where one of them is quantized. transformers only ties tensors."""

from collections.abc import Callable
from typing import Any

from torch import nn

from vllm_rocm._transformers.layers.slots import QUANTIZED_LAYERS, Slot
from vllm_rocm._weights.quantized import QuantizedWeight


def layer_ties(model: Any) -> dict[str, str]:
    """By the name of each layer that takes another's `weight`, the name of that one."""
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    return {
        target.removesuffix(".weight"): source.removesuffix(".weight")
        for target, source in ties
        if target.endswith(".weight") and source.endswith(".weight")
    }


def tie_weights(
    model: Any, theirs: Callable[..., Any], missing_keys: set[str] | None = None, recompute_mapping: bool = True
) -> Any:
    """`theirs` is transformers' method, which gets the ties between dense weights."""
    if not any(isinstance(module, QUANTIZED_LAYERS) for module in model.modules()):
        return theirs(missing_keys=missing_keys, recompute_mapping=recompute_mapping)
    declared = model.all_tied_weights_keys
    ties = dict(model.get_expanded_tied_weights_keys(all_submodels=True) if recompute_mapping else declared)
    for target_key, source_key in list(ties.items()):
        target, source = (_slot_of(model, key) for key in (target_key, source_key))
        if isinstance(source.weight, QuantizedWeight):
            _tie_quantized(target_key, target, source.weight)
            del ties[target_key]
        elif isinstance(target.weight, QuantizedWeight):
            target.install_dense(source.weight)
    model.all_tied_weights_keys = ties
    try:
        return theirs(missing_keys=missing_keys, recompute_mapping=False)
    finally:
        model.all_tied_weights_keys = declared


def _slot_of(model: nn.Module, key: str) -> Slot:
    layer, _, attribute = key.rpartition(".")
    return Slot(model.get_submodule(layer), attribute)


def _tie_quantized(key: str, target: Slot, weight: QuantizedWeight) -> None:
    if not isinstance(target.module, (nn.Linear, nn.Embedding, *QUANTIZED_LAYERS)) or target.shape != weight.shape:
        raise ValueError(f"can't tie {key} to a quantized weight: expected a layer of shape {list(weight.shape)}")
    target.install(weight)
