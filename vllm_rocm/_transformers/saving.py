"""Turns a model's quantized layers into a checkpoint: of compressed-tensors, or in gpt-oss's own format."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import WeightConverter
from transformers.conversion_mapping import get_model_conversion_mapping

from vllm_rocm._transformers.compressed_settings import FP8_FORMAT, INT4_FORMAT, MIXED_FORMAT, MXFP4_FORMAT
from vllm_rocm._transformers.experts import PROJECTIONS, AcceleratedExperts
from vllm_rocm._transformers.linears import QuantizedLinear
from vllm_rocm._transformers.saved_experts import Naming, blocks_of, is_gpt_oss_mxfp4, layers_of
from vllm_rocm._transformers.slots import GROUP_SIZES, Slot
from vllm_rocm._transformers.stored_experts import LAYERS
from vllm_rocm._weights import fp8, int4_packing, mxfp4
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.quantized import QuantizedWeight

PRODUCER = "vllm_rocm"


class _Kind(NamedTuple):
    """What the layers of one config group share."""

    format: str
    num_bits: int
    type: str
    symmetric: bool
    strategy: str
    group_size: int | None


def to_checkpoint(model: nn.Module, state: dict[str, Tensor], in_place: bool) -> dict[str, Any]:
    """Replaces the quantized entries of `state`, and returns the `quantization_config` that describes them.

    `in_place` spares a copy of the packed weights, and leaves the model unusable.

    Raises:
        ValueError: if the format can't hold a weight. The model has not been changed then.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    held = {}
    for name, module in modules.items():
        if not isinstance(module, QuantizedWeight):
            continue
        parent, _, attribute = name.rpartition(".")
        is_linear = attribute == "weight" and isinstance(modules[parent], QuantizedLinear)
        if not is_linear and not (attribute in PROJECTIONS and isinstance(modules[parent], AcceleratedExperts)):
            raise ValueError(f"can't save {name}: a checkpoint holds only the weights of linear layers and experts")
        held[name] = Slot(modules[parent], attribute), module.from_state_dict(state, f"{name}.")
        for key in module.state_dict():
            del state[f"{name}.{key}"]
    dense = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    if not all(is_gpt_oss_mxfp4(slot) for slot, _ in held.values()):
        return _to_compressed_tensors(model, held, state, in_place) | {"ignore": dense, "producer": PRODUCER}
    for name, (slot, weight) in held.items():
        state |= {name + ending: tensor for ending, tensor in blocks_of(slot, weight).items()}
    return {"quant_method": "mxfp4", "modules_to_not_convert": dense, "producer": PRODUCER}


def _to_compressed_tensors(
    model: nn.Module, held: dict[str, tuple[Slot, QuantizedWeight]], state: dict[str, Tensor], in_place: bool
) -> dict[str, Any]:
    weights: dict[str, QuantizedWeight] = {}
    targets = defaultdict(list)
    naming = Naming(model)
    for name, (slot, weight) in held.items():
        target = parent = name.rpartition(".")[0]
        layers = {parent: weight}
        if slot.holds_experts:
            names = naming.layers(slot)
            layers = {f"{parent}.{layer}": rows for layer, rows in layers_of(slot, names, weight)}
            # Readers match a layer by the names that most models use, whatever the tensors are called.
            target = rf"re:{re.escape(parent)}\.\d+\.({'|'.join(dict.fromkeys(LAYERS[slot.attribute][0] + names))})$"
        targets[_kind_of(*next(iter(layers.items())))].append(target)
        weights |= layers

    for layer, weight in weights.items():
        state |= {f"{layer}.{part}": tensor for part, tensor in _parts_of(weight, in_place).items()}
    formats = {kind.format for kind in targets}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else MIXED_FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": _group(kind, layers) for i, (kind, layers) in enumerate(targets.items())},
    }


def would_be_converted(model: Any, keys: Iterable[str]) -> bool:
    """Whether transformers would split or merge one of these tensors, to restore an older layout."""
    conversions = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    converters = [each.reverse_transform() for each in conversions if isinstance(each, WeightConverter)]
    return any(converter.rename_source_key(key)[1] is not None for key in keys for converter in converters)


def _kind_of(layer: str, weight: QuantizedWeight) -> _Kind:
    if isinstance(weight, Int4Weight):
        if weight.order.numel():
            raise ValueError(
                f"can't save {layer}: it has act-order, which compressed-tensors does not hold. Keep the checkpoint "
                "that it came from, or use torch.save"
            )
        is_whole_row = weight.scales.shape[1] == 1 and weight.group_size not in GROUP_SIZES
        grouping = ("channel", None) if is_whole_row else ("group", weight.group_size)
        return _Kind(INT4_FORMAT, 4, "int", not weight.zeros.numel(), *grouping)
    if isinstance(weight, fp8.Fp8Weight):
        strategy = weight._granularity()
        if strategy == "group" and weight.shape[1] % fp8.BLOCK:
            raise ValueError(
                f"can't save {layer}: the last group of each row is short, which compressed-tensors does not hold. "
                "Use torch.save"
            )
        return _Kind(FP8_FORMAT, 8, "float", True, strategy, fp8.BLOCK if strategy == "group" else None)
    return _Kind(MXFP4_FORMAT, 4, "float", True, "group", mxfp4.GROUP)


def _parts_of(weight: Any, in_place: bool) -> dict[str, Tensor]:
    if isinstance(weight, Int4Weight):
        packed, scales, zeros, _ = weight._tensors()
        return int4_packing.to_compressed_tensors(packed, scales, zeros, in_place)
    if isinstance(weight, fp8.Fp8Weight):
        scales = weight.scales.flatten() if weight._granularity() == "tensor" else weight.scales
        parts = {"weight": weight.codes, "weight_scale": scales}
    else:
        parts = {"weight_packed": weight.codes, "weight_scale": weight.scales}
    # safetensors refuses tensors that share memory, as those of a layer with two names would.
    return {part: tensor.to("cpu", copy=not in_place) for part, tensor in parts.items()}


def _group(kind: _Kind, layers: list[str]) -> dict[str, Any]:
    weights = kind._asdict()
    if kind.strategy == "block":
        weights["block_structure"] = [fp8.BLOCK, fp8.BLOCK]
    if kind.format == MXFP4_FORMAT:
        weights["scale_dtype"] = "torch.uint8"
    return {"targets": layers, "format": weights.pop("format"), "weights": weights}
