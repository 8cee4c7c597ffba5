"""Turns a model's int4 layers into a compressed-tensors checkpoint."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import WeightConverter
from transformers.conversion_mapping import get_model_conversion_mapping

from vllm_rocm._transformers.linears import GROUP_SIZES, Int4Linear
from vllm_rocm._weights import int4_packing
from vllm_rocm._weights.int4 import Int4Weight

PRODUCER = "vllm_rocm"
_LAYOUT = "pack-quantized"


def to_compressed_tensors(model: nn.Module, state: dict[str, Tensor], in_place: bool) -> dict[str, Any]:
    """Replaces the int4 entries of `state`, and returns the `quantization_config` that describes them.

    `in_place` spares a copy of the packed weights, and leaves the model unusable.

    Raises:
        ValueError: if the format can't hold a weight. Nothing has been changed then.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    weights = {}
    for name, module in modules.items():
        if not isinstance(module, Int4Weight):
            continue
        layer, _, attribute = name.rpartition(".")
        if attribute != "weight" or not isinstance(modules[layer], Int4Linear):
            raise ValueError(f"can't save {name}: compressed-tensors holds only the weights of linear layers")
        weight = Int4Weight.from_state_dict(state, f"{name}.")
        if weight.order.numel():
            raise ValueError(
                f"can't save {layer}: it has act-order, which compressed-tensors does not hold. Keep the checkpoint "
                "that it came from, or use torch.save"
            )
        weights[layer] = weight

    targets = defaultdict(list)
    for layer, weight in weights.items():
        for key in weight.state_dict():
            del state[f"{layer}.weight.{key}"]
        packed, scales, zeros, _ = weight._tensors()
        tensors = int4_packing.to_compressed_tensors(packed, scales, zeros, in_place)
        state |= {f"{layer}.{part}": tensor for part, tensor in tensors.items()}
        is_whole_row = scales.shape[1] == 1 and weight.group_size not in GROUP_SIZES
        targets[None if is_whole_row else weight.group_size, zeros is None].append(layer)
    return {
        "quant_method": "compressed-tensors",
        "format": _LAYOUT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": _group(layers, *kind) for i, (kind, layers) in enumerate(targets.items())},
        "ignore": [name for name, module in modules.items() if isinstance(module, nn.Linear)],
        "producer": PRODUCER,
    }


def would_be_converted(model: Any, keys: Iterable[str]) -> bool:
    """Whether transformers would split or merge one of these tensors, to restore an older layout."""
    conversions = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    converters = [each.reverse_transform() for each in conversions if isinstance(each, WeightConverter)]
    return any(converter.rename_source_key(key)[1] is not None for key in keys for converter in converters)


def _group(layers: list[str], group_size: int | None, symmetric: bool) -> dict[str, Any]:
    strategy = "channel" if group_size is None else "group"
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "strategy": strategy, "group_size": group_size}
    return {"targets": layers, "format": _LAYOUT, "weights": weights}
