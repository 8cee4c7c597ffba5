"""Holds a checkpoint's names and shapes against the model, before any tensor is read."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import WeightConverter
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key

from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._transformers.checkpoint.methods.layouts import UNSCALED_FP8, Parts
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, calibrated_by
from vllm_rocm._transformers.checkpoint.quantizer import Recipe, placeholder
from vllm_rocm._transformers.checkpoint.stored import Stored, StoredTensor
from vllm_rocm._transformers.layers.embeddings import why_embedding_stays
from vllm_rocm._transformers.layers.slots import stays_dense
from vllm_rocm._transformers.layers.ties import layer_ties
from vllm_rocm._weights.quantized import blank_states

# Older releases of transformers stored these, and later ones compute them.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


class KeyMapping:
    """Renames stored tensors as `from_pretrained` will."""

    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.prefix = model.base_model_prefix
        with blank_states():
            self.blanks: dict[str, Tensor] = model.state_dict(keep_vars=True)

    def targets_of(self, name: str) -> tuple[list[str], bool]:
        """The keys that the tensor fills, and whether it is merged or split on the way."""
        target, pattern = rename_source_key(name, self.renamings, self.converters, self.prefix, self.blanks)
        if target not in self.blanks and name in self.blanks:
            return [name], False
        if pattern is None:
            return [target], False
        patterns = next(each for each in self.converters if pattern in each.source_patterns).target_patterns
        return [target.replace(patterns[0], each) for each in patterns], True

    def has_a_place_for(self, name: str) -> bool:
        """For the tensor itself, or for the weight that it is a part of."""
        weight = f"{name.rpartition('.')[0]}.weight"
        return any(self.targets_of(each)[0][0] in self.blanks for each in (name, weight))

    def steps_of(self, name: str) -> list[Any]:
        """The operations by which transformers converts the tensor."""
        converter, _ = self.converter_of(name)
        return [] if converter is None else converter.operations

    def converter_of(self, name: str) -> tuple[Any, str | None]:
        """With the pattern by which it takes the tensor."""
        _, pattern = rename_source_key(name, self.renamings, self.converters, self.prefix, self.blanks)
        return next((each for each in self.converters if pattern in each.source_patterns), None), pattern


def converted_keys(model: Any, stored: Stored) -> set[str]:
    """The model's keys that transformers fills by merging or splitting stored tensors."""
    found = map(KeyMapping(model).targets_of, in_order(stored))
    return {target for targets, is_converted in found if is_converted for target in targets}


def layers_in(stored: Stored) -> dict[str, Parts]:
    """By each layer's name, meta tensors like its own."""
    layers: dict[str, Parts] = defaultdict(dict)
    for key, tensor in stored.items():
        stem, _, part = key.rpartition(".")
        layers[stem][part] = tensor.blank()
    return layers


def packed_layers(model: Any, stored: Stored, scheme: Scheme) -> dict[str, Recipe]:
    """The quantized layers. It also takes out of `stored` what the model has no use for in that form."""
    names = KeyMapping(model)
    layers = layers_in(stored)
    recipes = {}
    for stem in in_order(layers):
        parts = layers[stem]
        layout = scheme.layout_of(parts)
        if layout is None and not UNSCALED_FP8.claims(parts):
            continue
        (target, *_), is_converted = names.targets_of(f"{stem}.weight")
        if UNSCALED_FP8.claims(parts) and _is_a_plain_table(model, names, target, scheme):
            layout = UNSCALED_FP8
        if layout is None:
            continue
        if target not in names.blanks:
            continue
        if is_converted and not all(map(_only_unpads, names.steps_of(f"{stem}.weight"))):
            raise ValueError(
                f"{stem} is quantized, which is unsupported for a layer that transformers merges or splits as it loads"
            )
        name = target.removesuffix(".weight")
        layer = model.get_submodule(name)
        routes = stays_dense(model, name) and layer.weight.dim() == 2
        looks_up = isinstance(layer, nn.Embedding) and not why_embedding_stays(layer)
        if type(layer) is not nn.Linear and not routes and not looks_up:
            raise ValueError(f"{name} is quantized, which is unsupported for a {type(layer).__name__}")
        blanks = layout.parts_in(stem, parts)
        if getattr(layer, "bias", None) is None:
            drop_zero_bias(stored, stem)
        require_known_parts(stored, stem, parts.keys() - blanks.keys())
        m, k = layer.weight.shape
        layout.check(name, m, k, blanks)
        recipe = Recipe(blanks, partial(layout.convert, m, k))
        if routes:
            _dequantize_when_read(stored, stem, recipe, (m, k))
        else:
            recipes[name] = recipe
    return recipes


def _is_a_plain_table(model: Any, names: KeyMapping, target: str, scheme: Scheme) -> bool:
    """In another writer's checkpoint, fp8 codes without a scale have more likely lost it."""
    layer = target.removesuffix(".weight")
    return scheme.is_ours and target in names.blanks and isinstance(model.get_submodule(layer), nn.Embedding)


def tied_layers(model: Any, stored: Stored, recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """The layers that have no weight in `stored`, and are tied to a quantized one. Each gets its recipe and tensors."""
    ties = layer_ties(model)
    if recipes.keys().isdisjoint((*ties, *ties.values())):
        return {}
    names = KeyMapping(model)
    layers = layers_in(stored)
    stems = {
        names.targets_of(f"{stem}.weight")[0][0].removesuffix(".weight"): stem
        for stem in in_order(layers)
        if layers[stem].keys() != {"bias"}
    }
    shared = {}
    for pair in ties.items():
        for absent, present in (pair, pair[::-1]):
            if present in recipes and present in stems and absent not in stems:
                shared[absent] = recipes[present]
                stored |= {f"{absent}.{part}": stored[f"{stems[present]}.{part}"] for part in recipes[present].parts}
    return shared


def _only_unpads(step: Any) -> bool:
    """Whether this step of a conversion leaves alone a weight that has the model's shape already."""
    return type(step).__name__.endswith("UnpadVocab")


def require_known_parts(stored: Stored, stem: str, others: Iterable[str]) -> None:
    """`others` are a quantized layer's parts outside its layout. One that we don't know may change its values."""
    for part in sorted(others):
        if part == "weight":
            del stored[f"{stem}.weight"]  # The dense original, which transformers passes over too.
        elif part != "bias" and not calibrated_by(f"{stem}.{part}"):
            raise ValueError(f"{stem}.{part} is unsupported in a quantized layer, and may change the result")


def drop_zero_bias(stored: Stored, stem: str) -> None:
    """Some GPTQ writers give every layer one."""
    if (bias := stored.pop(f"{stem}.bias", None)) is not None and bias.read().any():
        raise ValueError(f"{stem} has a bias, and config.json gives it none")


def _dequantize_when_read(stored: Stored, stem: str, recipe: Recipe, shape: tuple[int, int]) -> None:
    """For a router or the like. Most read their weight as a tensor, and so does the fused decoder."""
    parts = {part: stored.pop(f"{stem}.{part}") for part in recipe.parts}

    def read() -> Tensor:
        weight = recipe.converted(stem, {part: tensor.read() for part, tensor in parts.items()})
        return weight._packed().dequantize(torch.float32)

    stored[f"{stem}.weight"] = StoredTensor(f"{stem}.weight", shape, torch.float32, read)


class MatchedTensors(NamedTuple):
    """What becomes of each stored tensor."""

    taken: Stored  # For from_pretrained, with a placeholder for each quantized weight.
    sources: dict[str, Stored]  # The parts of each quantized weight.
    calibrations: list[str]
    skipped: Stored  # The model has no place for these.
    unexpected: list[str]  # Those of the skipped ones that neither the model nor its config accounts for.


def match(model: Any, stored: Stored, recipes: Mapping[str, Recipe]) -> MatchedTensors:
    """Holds the tensors against the staged model.

    Raises:
        ValueError: if a tensor is missing or misshapen.
    """
    names = KeyMapping(model)
    is_computed = _any_of(_COMPUTED)
    is_expected = _any_of((*(model._keys_to_ignore_on_load_unexpected or ()), *_mtp_layers(model.config)))
    filled: set[str] = set()
    merged: dict[str, list[str]] = defaultdict(list)
    found = MatchedTensors({}, defaultdict(dict), [], {}, [])
    for name in in_order(stored):
        targets, is_converted = names.targets_of(name)
        blank = names.blanks.get(targets[0])
        if blank is None:
            if calibrated_by(name):
                found.calibrations.append(name)
            elif not is_computed.search(name):
                found.skipped[name] = stored[name]
                if not is_expected.search(name) and not is_expected.search(targets[0]):
                    found.unexpected.append(name)
            continue
        if not is_converted and targets[0] in filled:
            continue  # transformers takes the first of two names for one tensor.
        _require_like(stored[name], blank, is_converted)
        filled.update(targets)
        is_weight = isinstance(blank, nn.Parameter) and blank.is_floating_point()
        layer, _, part = targets[0].rpartition(".")
        if layer in recipes and part in recipes[layer].parts:
            found.sources[layer][part] = stored[name]
            # Under its stored name, transformers notes the renaming that it took, and undoes that when it saves.
            weight = name if part == "weight" else f"{name.rpartition('.')[0]}.weight"
            found.taken[weight] = StoredTensor(weight, (1,), torch.float32, placeholder)
            continue
        found.taken[name] = stored[name]
        if is_converted:
            merged[targets[0]].append(name)
        stored[name].finite_as = blank.dtype if is_weight else None

    ties = model.all_tied_weights_keys
    filled = {ties.get(target, target) for target in filled}
    may_be_missing = _any_of(model._keys_to_ignore_on_load_missing or ())
    for target in names.blanks:
        if ties.get(target, target) not in filled and not may_be_missing.search(target):
            if codes := next((name for name in found.unexpected if stored[name].holds_codes()), None):
                raise _unknown_codes(stored[codes])
            raise ValueError(f"the tensor {target} is missing")
    for target, sources in merged.items():
        _require_mergeable(model, names, target, {name: stored[name] for name in sources})
    return found


def _require_mergeable(model: Any, names: KeyMapping, target: str, sources: Stored) -> None:
    """Runs transformers' conversion on blanks. With real tensors, its error would come late and name no cause."""
    converter = copy.deepcopy(names.converter_of(next(iter(sources)))[0])
    for name, tensor in sources.items():
        converter.add_tensor(target, name, names.converter_of(name)[1], tensor.blank())
    try:
        results = converter.convert(target, model=model, config=model.config)
    except (IndexError, KeyError, RuntimeError, ValueError) as error:  # Only their code has run.
        raise ValueError(f"some tensors that transformers merges into {target} are missing or misshapen") from error
    for key, result in results.items():
        shape = (result[0] if isinstance(result, list) else result).shape
        if key in names.blanks and shape != names.blanks[key].shape:
            expected = list(names.blanks[key].shape)
            raise ValueError(f"the tensors of {key} make {list(shape)}, and config.json gives it {expected}")


def _mtp_layers(config: Any) -> list[str]:
    """Patterns for the layers that predict later tokens, where they are numbered after the model's last layer."""
    text = config.get_text_config(decoder=True)
    depth = getattr(text, "num_hidden_layers", None)
    counts = (getattr(text, key, None) for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    count = next((count for count in counts if type(count) is int), 0)
    return [rf"(^|\.)layers\.{depth + index}\." for index in range(count)] if type(depth) is int else []


def _unknown_codes(tensor: StoredTensor) -> ValueError:
    return ValueError(
        f"{tensor.name} is quantized, and config.json's quantization_config does not describe it, or its form is "
        f"unsupported ({tensor.name.rpartition('.')[2]} is {dtype_name(tensor.dtype)} {list(tensor.shape)})"
    )


def _require_like(tensor: StoredTensor, blank: Tensor, is_converted: bool) -> None:
    is_wide_float = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
    has_fitting_dtype = tensor.dtype == blank.dtype or (is_wide_float and blank.is_floating_point())
    if not has_fitting_dtype and tensor.holds_codes():
        raise _unknown_codes(tensor)
    if not has_fitting_dtype or not (is_converted or tensor.shape == blank.shape):
        raise ValueError(
            f"{tensor.name} is {dtype_name(tensor.dtype)} {list(tensor.shape)}, and config.json gives it "
            f"{dtype_name(blank.dtype)} {list(blank.shape)}"
        )


def in_order(names: Iterable[str]) -> list[str]:
    """Some of transformers' renamings depend on the names that came before."""
    return sorted(names, key=dot_natural_key)


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
