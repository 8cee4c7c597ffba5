"""From a model's parts to its distinct layers, under short names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vllm_rocm._ops.core.layers import AttentionLayer, DeltaNetLayer, ExpertsLayer, Layer, LinearLayer, NormLayer
from vllm_rocm._transformers.coverage import ModelPart, short_name

# vLLM runs each of these sets of siblings as one layer.
_MERGED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_PAIRED = (("k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_norm", "k_norm"))


def distinct_rows(parts: Iterable[ModelPart]) -> list[Layer]:
    """Linear layers come first, then experts, norms, attention and recurrent layers."""
    siblings: dict[str, dict[str, Layer]] = defaultdict(dict)
    for part in parts:
        if part.layer is not None:
            parent, _, name = part.name.rpartition(".")
            siblings[parent][name] = part.layer
    rows = dict.fromkeys(row for parent, layers in siblings.items() for row in _rows(parent, layers))
    kinds = [LinearLayer, ExpertsLayer, NormLayer, AttentionLayer, DeltaNetLayer]
    return sorted(rows, key=lambda row: (kinds.index(type(row)), row.name != "layer norms"))


def _rows(parent: str, layers: dict[str, Layer]) -> Iterator[Layer]:
    path = short_name(f"{parent}.").removesuffix("the model")
    prefix = path.removeprefix("self_attn.").removeprefix("mlp.")
    names = {name: name for name in layers}
    for first, second in _PAIRED:
        if first in layers and second in layers and replace(layers[first], name="") == replace(layers[second], name=""):
            names[first] = names[second] = f"{first}, {second}"
    for name, layer in layers.items():
        if isinstance(layer, AttentionLayer):
            yield replace(layer, name="latent attention" if layer.is_latent else "attention")
        elif isinstance(layer, NormLayer) and not path:
            yield replace(layer, name="layer norms")
        else:
            yield replace(layer, name=prefix + names[name])
        for merged_name, members in _MERGED.items():
            if name == members[-1] and (merged := _merged([layers.get(member) for member in members])):
                yield replace(merged, name=f"{prefix}{merged_name} (vLLM)")


def _merged(members: list[Layer | None]) -> LinearLayer | None:
    linears = [member for member in members if isinstance(member, LinearLayer)]
    if len(linears) < len(members) or len({(each.k, each.spec) for each in linears}) > 1:
        return None
    return replace(linears[0], m=sum(each.m for each in linears), bias=any(each.bias for each in linears))
