"""The `compressed-tensors` method, which llm-compressor writes, and which we save in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._transformers.checkpoint.methods.fp8 import require_block_size
from vllm_rocm._transformers.checkpoint.methods.layouts import (
    Fp8Layout,
    Int4Layout,
    Layout,
    Mxfp4Layout,
    Parts,
    require_stated_shape,
)
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, quantized_values, reads, text_name
from vllm_rocm._transformers.checkpoint.methods.settings import Settings, matches, word
from vllm_rocm._weights import fp8, int4_packing, mxfp4
from vllm_rocm._weights.checks import FLOATS, require
from vllm_rocm._weights.fp8 import FP8_BY_BLOCK, FP8_BY_ROW
from vllm_rocm._weights.int4 import INT4, Int4Weight
from vllm_rocm._weights.mxfp4 import MXFP4_SPEC
from vllm_rocm._weights.row_major import FORMATS, RowMajorWeight
from vllm_rocm._weights.spec import DENSE, WeightSpec, int4_spec

INT4_FORMAT = "pack-quantized"
FP8_FORMAT = "float-quantized"
MXFP4_FORMAT = "mxfp4-pack-quantized"
_UNPACKED_FORMAT = "int-quantized"
MIXED_FORMAT = "mixed-precision"

_HARMLESS = ("quantization_status", "global_compression_ratio")
_WEIGHTS_HARMLESS = ("observer", "observer_kwargs", "zp_dtype")
_USUAL_GROUP_SIZES = (32, 64, 128)
_KEEPS_THE_ORDER = ("weight", "static", "false")
_REORDERS = ("group", "dynamic", "true")


@reads("compressed-tensors")
def read_compressed_tensors(settings: Settings) -> Scheme:
    default_format = settings.get("format")
    sparsity = settings.get("sparsity_config")
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        raise ValueError("its sparsity_config is unsupported; only plain weight quantization loads")
    ignored = _Targets(settings.names("ignore"))
    every_group = [
        _Group(name, entries, default_format)
        for name, entries in Settings("config_groups", settings.get("config_groups")).entries.items()
    ]
    groups = [group for group in every_group if group.spec != DENSE]
    rounds_activations = any(group.activations for group in every_group)
    also_quantized = quantized_values(activations=rounds_activations, kv_cache=settings.get("kv_cache_scheme"))
    settings.refuse_the_rest(_HARMLESS)

    def spec_of(layer: str) -> WeightSpec:
        if ignored.name(layer) or ignored.match(layer):
            return DENSE
        # A layer's own name goes before a pattern, and that before its class.
        named = (group for group in groups if group.targets.name(layer))
        matched = (group for group in groups if group.targets.match(layer))
        by_class = (group for group in groups if group.targets.name("Linear"))
        return next((group.spec for group in (*named, *matched, *by_class)), DENSE)

    return Scheme(_layouts(groups), spec_of, also_quantized)


class _Targets:
    def __init__(self, targets: list[str]) -> None:
        self._names = set(map(text_name, targets))
        self._patterns = [target[3:] for target in targets if target.startswith("re:")]

    def name(self, layer: str) -> bool:
        return text_name(layer) in self._names

    def match(self, layer: str) -> bool:
        return any(matches(pattern, layer) for pattern in self._patterns)


class _Group:
    def __init__(self, name: str, entries: object, default_format: object) -> None:
        group = Settings(name, entries, f"{name}'s ")
        self.name = name
        self.activations = bool(group.get("input_activations", "output_activations"))
        self.targets = _Targets(group.names("targets"))
        self.format = str(group.get("format", default=default_format))
        self.spec = DENSE
        # A group for attention has only activations.
        if group.get("weights") is not None or not self.activations:
            weights = Settings(f"{name}.weights", group.get("weights"), f"{name}'s ")
            self._read_weights(weights)
            weights.refuse_the_rest(_WEIGHTS_HARMLESS)
        group.refuse_the_rest()

    def _read_weights(self, weights: Settings) -> None:
        self.is_symmetric = weights.flag("symmetric", True)
        group_size = weights.group_size("group_size", default=-1)
        if weights.choice("type", "int", "float") != "float":
            self._read_int4(weights, group_size)
            return
        if not self.is_symmetric:
            raise ValueError(f"{self.name}'s symmetric is false, which is unsupported for floats")
        weights.choice("actorder", *_KEEPS_THE_ORDER)
        bits = weights.get("num_bits", default=8)
        if bits == 8:
            self._read_fp8(weights, group_size)
        elif bits == 4:
            self._read_mxfp4(weights, group_size)
        else:
            raise ValueError(f"{self.name}'s num_bits is {bits!r}, which is unsupported for floats; expected 8 or 4")

    def _read_int4(self, weights: Settings, group_size: int) -> None:
        weights.require_four_bits("num_bits")
        self._require_format("int", INT4_FORMAT, _UNPACKED_FORMAT)
        weights.choice("strategy", "group", "channel")
        self.has_order = weights.choice("actorder", *_REORDERS, *_KEEPS_THE_ORDER) in _REORDERS
        self.spec = int4_spec(group_size)

    def _read_fp8(self, weights: Settings, group_size: int) -> None:
        self._require_format("float", FP8_FORMAT, "naive-quantized")
        implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")  # As the library infers it.
        self.granularity = weights.choice("strategy", "tensor", "channel", "block", "group") or implied
        if self.granularity == "block":
            require_block_size(weights, "block_structure")
        self._require_group_size(group_size, fp8.BLOCK if self.granularity == "group" else -1)
        self.spec = FP8_BY_ROW if self.granularity in ("tensor", "channel") else FP8_BY_BLOCK

    def _read_mxfp4(self, weights: Settings, group_size: int) -> None:
        if "nvfp4" in word(self.format) or word(weights.get("strategy")) == word("tensor_group"):
            raise ValueError(f"{self.name}'s weights are NVFP4, which is unsupported; expected MXFP4")
        self._require_format("float", MXFP4_FORMAT)
        weights.choice("strategy", "group")
        self._require_group_size(group_size, mxfp4.GROUP)
        self.spec = MXFP4_SPEC

    def _require_format(self, kind: str, *formats: str) -> None:
        if word(self.format) not in map(word, (*formats, MIXED_FORMAT)):
            raise ValueError(
                f"{self.name}'s format is {self.format}, which is unsupported for its weights of type {kind!r}; "
                f"expected {' or '.join(formats)}"
            )

    def _require_group_size(self, group_size: int, expected: int) -> None:
        if group_size != expected:
            raise ValueError(f"{self.name}'s group_size is {group_size}, which is unsupported; expected {expected}")


def _layouts(groups: list[_Group]) -> tuple[Layout, ...]:
    layouts: list[Layout] = []
    if int4_groups := [group for group in groups if group.spec.format == "int4"]:
        layouts.append(_int4_layout(int4_groups))
        if any(word(group.format) != word(INT4_FORMAT) for group in int4_groups):
            layouts.append(_UnpackedInt4Layout(frozenset(group.spec.group_size for group in int4_groups)))
    if granularities := {group.granularity for group in groups if group.spec in (FP8_BY_ROW, FP8_BY_BLOCK)}:
        layouts.append(Fp8Layout(granularities))
    if any(group.spec == MXFP4_SPEC for group in groups):
        layouts.append(Mxfp4Layout())
    return tuple(layouts)


def _int4_layout(groups: list[_Group]) -> Int4Layout:
    def repack(weight_shape: Any = None, weight_g_idx: Any = None, **tensors: Any) -> Int4Weight:
        weight = Int4Weight.from_compressed_tensors(**tensors, g_idx=weight_g_idx)
        require_stated_shape(weight_shape, weight)
        if weight._packed().tiling.has_zeros and all(group.is_symmetric for group in groups):
            raise ValueError("symmetric is true, and the layer has zero points")
        return weight

    required = ["weight_packed", "weight_scale"]
    required += ["weight_zero_point"] * all(not group.is_symmetric for group in groups)
    required += ["weight_g_idx"] * all(group.has_order for group in groups)
    optional = ("weight_zero_point", "weight_g_idx", "weight_shape")
    return Int4Layout(repack, tuple(required), optional, frozenset(group.spec.group_size for group in groups))


class _UnpackedInt4Layout(Int4Layout):
    """A signed byte for each code and zero point. The presets that also quantize activations store these."""

    code_dtype = torch.int8

    def __init__(self, group_sizes: frozenset[int]) -> None:
        super().__init__(self._repack, ("weight", "weight_scale"), ("weight_zero_point", "weight_g_idx"), group_sizes)

    def claims(self, blanks: Parts) -> bool:
        return "weight" in blanks and blanks["weight"].dtype == torch.int8

    def shape_of(self, blanks: Parts) -> tuple[int, int]:
        m, k = blanks["weight"].shape
        return m, k

    def check(self, name: str, m: int, k: int, blanks: Parts) -> None:
        require(f"{name}.weight", blanks["weight"], (torch.int8,), (m, k))

    def _repack(
        self, weight: Tensor, weight_scale: Tensor, weight_zero_point: Any = None, weight_g_idx: Any = None
    ) -> Int4Weight:
        scales = require("weight_scale", weight_scale, FLOATS, (len(weight), None))
        zeros = None
        if weight_zero_point is not None:
            zeros = _unsigned(require("weight_zero_point", weight_zero_point, (torch.int8,), tuple(scales.shape)))
        return Int4Weight(
            *int4_packing.assemble(weight.shape[1], lambda slab: _unsigned(weight[slab]), scales, zeros, weight_g_idx)
        )


def _unsigned(values: Tensor) -> Tensor:
    if values.min() < -8 or values.max() > 7:
        raise ValueError("it holds integers of more than 4 bits, which are unsupported")
    return values + 8


class ConfigGroup(NamedTuple):
    """What the layers of one config group share."""

    format: str
    num_bits: int
    type: str
    symmetric: bool
    strategy: str
    group_size: int | None

    @property
    def has_fp8_groups(self) -> bool:
        return self.format == FP8_FORMAT and self.strategy in ("group", "block")


def kind_of(layer: str, weight: RowMajorWeight) -> ConfigGroup:
    if weight.format == INT4.id:
        if weight.order is not None:
            raise ValueError(
                f"can't save {layer}: it has act-order, which compressed-tensors does not hold. Keep the checkpoint "
                "that it came from, or use torch.save"
            )
        is_whole_row = weight.scales.shape[1] == 1 and weight.group_size not in _USUAL_GROUP_SIZES
        grouping = ("channel", None) if is_whole_row else ("group", weight.group_size)
        return ConfigGroup(INT4_FORMAT, 4, "int", weight.zeros is None, *grouping)
    if weight.format == fp8.FP8.id:
        strategy = fp8.granularity_of(weight)
        if strategy == "group" and weight.k % fp8.BLOCK:
            raise ValueError(
                f"can't save {layer}: the last group of each row is short, which compressed-tensors does not hold. "
                "Use torch.save"
            )
        return ConfigGroup(FP8_FORMAT, 8, "float", True, strategy, fp8.BLOCK if strategy == "group" else None)
    if weight.format != mxfp4.MXFP4.id:
        label = FORMATS[weight.format].label
        raise ValueError(f"can't save {layer}: compressed-tensors does not hold {label}. Use torch.save")
    return ConfigGroup(MXFP4_FORMAT, 4, "float", True, "group", mxfp4.GROUP)


def saved_parts(weight: RowMajorWeight) -> dict[str, Tensor]:
    """It may overwrite the weight's codes."""
    if weight.format == INT4.id:
        return int4_packing.to_compressed_tensors(weight.codes, weight.scales, weight.zeros)
    if weight.format == fp8.FP8.id:
        scales = weight.scales.flatten() if fp8.granularity_of(weight) == "tensor" else weight.scales
        return {"weight": weight.codes, "weight_scale": scales}
    return {"weight_packed": weight.codes, "weight_scale": weight.scales}


def saved_settings(targets: Mapping[ConfigGroup, list[str]], dense_layers: list[str]) -> dict[str, Any]:
    formats = {kind.format for kind in targets}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else MIXED_FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": _saved_group(*group) for index, group in enumerate(targets.items())},
        "ignore": dense_layers,
    }


def _saved_group(kind: ConfigGroup, layers: list[str]) -> dict[str, Any]:
    weights = kind._asdict()
    if kind.strategy == "block":
        weights["block_structure"] = [fp8.BLOCK, fp8.BLOCK]
    if kind.format == MXFP4_FORMAT:
        weights["scale_dtype"] = "torch.uint8"
    return {"targets": layers, "format": weights.pop("format"), "weights": weights}
