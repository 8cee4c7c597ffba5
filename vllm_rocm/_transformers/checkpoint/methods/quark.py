"""The method of AMD's Quark. Every format keeps its codes in `weight`, so their dtype tells the formats apart."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._transformers.checkpoint.methods.fp8 import require_block_size
from vllm_rocm._transformers.checkpoint.methods.integers import IntegerLayout
from vllm_rocm._transformers.checkpoint.methods.layouts import Fp8Layout, Layout, Mxfp4Layout, Parts
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, Wildcards, quantized_values, reads
from vllm_rocm._transformers.checkpoint.methods.settings import Settings
from vllm_rocm._transformers.checkpoint.methods.writers import read_quarks_export
from vllm_rocm._weights import int4_packing, mxfp4, nibbles
from vllm_rocm._weights.checks import FLOATS, INT32S, require
from vllm_rocm._weights.fp8 import FP8_BY_BLOCK, FP8_BY_ROW
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.mxfp4 import MXFP4_SPEC
from vllm_rocm._weights.spec import DENSE, WeightSpec, int4_spec

# These only choose the values, or fold what they do into the stored tensors.
_OFFLINE_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "smoothquant", "autosmoothquant")
_WEIGHT_HARMLESS = (
    "observer_cls", "round_method", "scale_calculation_mode", "scale_type", "symmetric", "max_input_numel",
    "enable_buffer_reuse", "is_dynamic", "ch_axis", "zero_point_type",
)  # fmt: skip
_SIGN_BITS = 0x88888888 - 2**32  # Flipping them adds 8 to each nibble in two's complement.


class _LayerConfig(NamedTuple):
    spec: WeightSpec
    dtype: str | None
    rounds_activations: bool


@reads("quark")
def read_quark(settings: Settings) -> Scheme:
    settings.choice("quant_mode", "eager_mode")
    _refuse_online_algorithms(settings.get("algo_config", default=[]))
    pack_method = read_quarks_export(settings).choice("pack_method", "reorder", "order")
    default = _layer_config(settings.section("global_quant_config"))
    by_type = _layer_configs(settings.section("layer_type_quant_config"))
    by_name = _layer_configs(settings.section("layer_quant_config"))
    rounds_cache = settings.get("kv_cache_quant_config") or settings.section("export").get("kv_cache_group")
    rounds_scores = settings.get("softmax_quant_spec")
    excluded = Wildcards(settings.names("exclude"))
    settings.refuse_the_rest({"kv_cache_post_rope"})
    named = [(Wildcards([name]), config.spec) for name, config in by_name.items()]

    def spec_of(layer: str) -> WeightSpec:
        if layer in excluded:
            return DENSE
        return next((spec for names, spec in named if layer in names), by_type.get("Linear", default).spec)

    configs = [default, *by_type.values(), *by_name.values()]
    rounds_activations = rounds_scores or any(config.rounds_activations for config in configs)
    also_quantized = quantized_values(activations=rounds_activations, kv_cache=rounds_cache)
    return Scheme(_layouts(configs, pack_method != "order"), spec_of, also_quantized)


def _refuse_online_algorithms(entries: object) -> None:
    for entry in entries if isinstance(entries, list) else [entries]:
        algorithm = Settings("algo_config", entry, "algo_config.")
        if algorithm.required_choice("name", *_OFFLINE_ALGORITHMS, "rotation") != "rotation":
            continue
        # The first two rotations fold into the weights. These turn activations as the model runs.
        for key in ("online_r1_rotation", "r3", "r4"):
            if algorithm.flag(key):
                raise algorithm.unsupported(key, "rotations that are folded into the weights")


def _layer_configs(section: Settings) -> dict[str, _LayerConfig]:
    return {name: _layer_config(section.section(name)) for name in section.entries}


def _layer_config(layer: Settings) -> _LayerConfig:
    rounds_activations = bool(layer.get("input_tensors"))
    if isinstance(layer.get("weight"), list):
        raise layer.unsupported("weight", "weights that are quantized in one step")
    weight = layer.section("weight")
    layer.refuse_the_rest({"output_tensors", "target_device"})
    dtype = weight.choice("dtype", "int4", "uint4", "fp8_e4m3", "fp4", "float16", "bfloat16")
    if dtype in (None, "float16", "bfloat16"):
        return _LayerConfig(DENSE, None, rounds_activations)
    spec = _spec(weight, dtype)
    weight.refuse_the_rest(_WEIGHT_HARMLESS)
    return _LayerConfig(spec, dtype, rounds_activations)


def _spec(weight: Settings, dtype: str | None) -> WeightSpec:
    sharing = {"fp8_e4m3": ("per_tensor", "per_channel", "per_block"), "fp4": ("per_group",)}
    qscheme = weight.required_choice("qscheme", *sharing.get(str(dtype), ("per_group", "per_channel")))
    if qscheme in ("per_channel", "per_group"):
        # The axis that has a scale for each index, or that is cut into groups.
        axes = (0, -2) if qscheme == "per_channel" else (1, -1)
        if weight.get("ch_axis") not in axes:
            raise weight.unsupported("ch_axis", axes[0])
    if dtype == "fp4":
        weight.required_choice("scale_format", "e8m0")
        weight.required_choice("group_size", str(mxfp4.GROUP))
        return MXFP4_SPEC
    weight.choice("scale_format", "float32")
    if qscheme == "per_block":
        require_block_size(weight, "block_size")
        return FP8_BY_BLOCK
    if dtype == "fp8_e4m3":
        return FP8_BY_ROW
    weight.choice("zero_point_type", "int32")
    return int4_spec(weight.group_size("group_size", default=-1))


def _layouts(configs: list[_LayerConfig], is_reordered: bool) -> tuple[Layout, ...]:
    dtypes = {config.dtype for config in configs}
    if {"int4", "uint4"} <= dtypes:
        raise ValueError("it mixes int4 and uint4 layers, which is unsupported, since their tensors look alike")
    layouts: list[Layout] = []
    if dtypes & {"int4", "uint4"}:
        specs = frozenset(config.spec for config in configs if config.spec.format == "int4")
        layouts.append(_Int4Layout("int4" in dtypes, is_reordered, specs))
    if "fp8_e4m3" in dtypes:
        layouts.append(Fp8Layout(["tensor", "channel", "block"]))
    if "fp4" in dtypes:
        layouts.append(Mxfp4Layout("weight"))
    return tuple(layouts)


class _Int4Layout(IntegerLayout):
    """The words and scales are `[k, m / 8]` and `[groups, m]` with groups, and `[m, k / 8]` and `[m]` without."""

    def __init__(self, is_signed: bool, is_reordered: bool, specs: frozenset[WeightSpec]) -> None:
        required = "weight", "weight_scale", "weight_zero_point"
        super().__init__(self._repack, required, specs=specs, scales_transposed=True)
        self._flipped_bits = _SIGN_BITS if is_signed else 0
        self._order = nibbles.EVEN_FIRST if is_reordered else nibbles.IN_ORDER

    def claims(self, blanks: Parts) -> bool:
        return "weight" in blanks and blanks["weight"].dtype == torch.int32

    def stacked(self, part: str, tensors: Sequence[Tensor], m: int, k: int) -> Tensor:
        if part == "weight" and tensors[0].shape == (m, k // 8) and int4_spec(-1) in self.specs:
            return torch.cat(list(tensors))
        return super().stacked(part, tensors, m, k)

    def _repack(
        self, _bits: int, _k: int, weight: Tensor, weight_scale: Tensor, weight_zero_point: Tensor
    ) -> Int4Weight:
        words = require("weight", weight, INT32S, (None, None))
        has_groups = weight_scale.dim() == 2
        m, k = (8 * words.shape[1], len(words)) if has_groups else (len(words), 8 * words.shape[1])
        scales = require("weight_scale", torch.atleast_2d(weight_scale), FLOATS, (None, m))
        zeros = require("weight_zero_point", torch.atleast_2d(weight_zero_point), INT32S, (len(scales), -(-m // 8)))

        def rows(slab: slice) -> Tensor:
            return self._unsigned(words[:, nibbles.words_of(slab)]).T if has_groups else self._unsigned(words[slab])

        return Int4Weight(*int4_packing.assemble(k, rows, scales.T, self._unsigned(zeros).T[:m], None))

    def _unsigned(self, words: Tensor) -> Tensor:
        return nibbles.unpack(words ^ self._flipped_bits, self._order)
