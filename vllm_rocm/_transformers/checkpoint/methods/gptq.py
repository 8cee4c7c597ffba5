"""The `gptq` and `awq` methods, which share their tensors' names and most of their settings."""

import re
from typing import Any

from torch import Tensor

from vllm_rocm._transformers.checkpoint.methods.integers import (
    WIDTHS,
    IntegerLayout,
    integer_spec,
    integer_weight,
    unpack_bits,
    words_for,
)
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, is_in_a_block, reads
from vllm_rocm._transformers.checkpoint.methods.settings import Settings, matches, word
from vllm_rocm._transformers.checkpoint.methods.writers import read_auto_rounds_activations, read_quarks_export
from vllm_rocm._weights import nibbles
from vllm_rocm._weights.checks import FLOATS, INT32S, require
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.spec import DENSE, WeightSpec

_TENSORS = ("qweight", "qzeros", "scales")
# To write version 1, GPTQModel subtracts these from whole words of zero points, in turn. So a zero point of 0 borrows
# from its neighbour. Those for 3 bits are not even a row of ones, and since release 7 it treats each zero point alone.
_GPTQMODEL_OFFSETS = {
    2: (0x55555555,),
    3: (0x24924924, 0x92492492 - 2**32, 0x49249249),
    4: (0x11111111,),
    8: (0x01010101,),
}


@reads("gptq")
def read_gptq(settings: Settings) -> Scheme:
    bits = settings.bits("bits", "wbits", among=WIDTHS)
    named = {str(value) for key in ("checkpoint_format", "format") if (value := settings.get(key)) is not None}
    if settings.flag("is_marlin_format"):
        named.add("marlin")
    formats = set(map(word, named))
    if formats not in (set(), {word("gptq")}, {word("gptq_v2")}):
        found = " and ".join(sorted(named))
        raise ValueError(f"the checkpoint_format is {found}, which is unsupported; expected gptq or gptq_v2")
    is_v2 = word("gptq_v2") in formats
    meta = settings.section("meta")
    writers = meta.names("quantizer")
    meta.refuse_a_change_of_meaning()
    settings.get("backend")
    layers = IntegerLayers(settings, bits)
    offsets = {} if is_v2 else _word_offsets(writers)
    layout = gptq_layout(layers, settings.flag("sym"), is_v2, offsets=offsets, has_order=settings.flag("desc_act"))
    return _scheme(settings, layout, layers)


def _word_offsets(writers: list[str]) -> dict[int, tuple[int, ...]]:
    """A writer is named as in "gptqmodel:2.2.0"."""
    writer = next((writer for writer in writers if "gptqmodel" in word(writer)), None)
    if writer is None:
        return {}
    is_before_7 = re.search(r":v?[0-6]\.", writer)
    return {bits: offsets for bits, offsets in _GPTQMODEL_OFFSETS.items() if bits != 3 or is_before_7}


@reads("awq")
def read_awq(settings: Settings) -> Scheme:
    bits = settings.bits("bits", "w_bit", among=[4])
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, "gemm")
    if word(backend := settings.get("backend")) == word("llm-awq"):
        raise ValueError(f"backend is {backend!r}, whose layout is unsupported")
    settings.get("sym", "desc_act")  # transformers writes GPTQ's defaults into these, and AWQ ignores them.
    settings.section("meta").refuse_a_change_of_meaning()
    settings.choice("pack_method", "reorder")
    read_quarks_export(settings).choice("pack_method", "reorder")
    layers = IntegerLayers(settings, bits)
    return _scheme(settings, awq_layout(layers, not settings.flag("zero_point", True)), layers)


def _scheme(settings: Settings, layout: IntegerLayout, layers: "IntegerLayers") -> Scheme:
    settings.choice("packing_format", "auto_round:auto_gptq", "auto_round:auto_awq")
    settings.choice("data_type", "int", "int_sym")
    also_quantized = read_auto_rounds_activations(settings)
    settings.refuse_the_rest()
    return Scheme((layout,), layers.spec_of, also_quantized)


class IntegerLayers:
    """The settings that say which layers are quantized, to how many bits, and in groups of what size."""

    def __init__(self, settings: Settings, bits: int) -> None:
        settings.choice("pack_dtype", "int32")
        group_size = settings.group_size("group_size", "q_group_size", default=128)
        self.default = integer_spec(bits, group_size)
        self.has_head = settings.flag("lm_head")
        self.skipped = settings.names("modules_to_not_convert")
        self.chosen = tuple(settings.names("modules_in_block_to_quantize"))
        self.overrides: dict[str, WeightSpec] = {}  # By their patterns.
        dynamic = settings.section("dynamic")
        for pattern in dynamic.entries:
            if pattern.startswith("-:"):
                self.overrides[pattern[2:]] = DENSE
                continue
            override = dynamic.section(pattern)
            own_bits = override.bits("bits", among=(*WIDTHS, 16, 32), default=bits)
            spec = integer_spec(own_bits, override.group_size("group_size", default=group_size))
            self.overrides[pattern.removeprefix("+:")] = spec if own_bits in WIDTHS else DENSE
            read_auto_rounds_activations(override)
            override.choice("data_type", "int", "int_sym", "fp", "float")
            override.refuse_the_rest({"sym", "desc_act"})
        self.specs = {self.default, *self.overrides.values()} - {DENSE}

    def spec_of(self, layer: str) -> WeightSpec:
        if is_in_a_block(layer):
            is_chosen = not self.chosen or layer.endswith(self.chosen)
        else:
            is_chosen = self.has_head and layer.endswith("lm_head")
        if not is_chosen or any(name in layer for name in self.skipped):
            return DENSE
        return next((spec for pattern, spec in self.overrides.items() if matches(pattern, layer)), self.default)


def gptq_layout(
    layers: IntegerLayers,
    is_symmetric: bool,
    is_v2: bool,
    *,
    offsets: dict[int, tuple[int, ...]] | None = None,
    has_order: bool = False,
) -> IntegerLayout:
    """Version 1 stores each zero point less one. For the widths in `offsets`, it stores each word less those."""

    def repack(
        bits: int, k: int, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Any = None
    ) -> QuantizedWeight:
        qweight = require("qweight", qweight, INT32S, (None, None))
        m = qweight.shape[1]
        scales = require("scales", scales, FLOATS, (None, m))
        qzeros = require("qzeros", qzeros, INT32S, (len(scales), words_for(m, bits)))
        if added := (offsets or {}).get(bits):
            qzeros = qzeros + qzeros.new_tensor(added).repeat(qzeros.shape[1])[: qzeros.shape[1]]
        zeros = unpack_bits(qzeros, bits, m)
        zeros = zeros if is_v2 or added else (zeros + 1) & 2**bits - 1
        if is_symmetric:
            _refuse_shifted_zeros(zeros, bits, "sym is true", "the checkpoint_format is probably wrong")
        held = k if len(qweight) == words_for(k, bits) else 32 * len(qweight) // bits

        def rows(slab: slice) -> Tensor:
            return unpack_bits(qweight[:, slab].T, bits, held)

        return integer_weight(bits, held, rows, scales.T, zeros.T, g_idx)

    required = (*_TENSORS, "g_idx") if has_order else _TENSORS
    return IntegerLayout(repack, required, ("g_idx",), layers.specs, scales_transposed=True)


def awq_layout(layers: IntegerLayers, is_symmetric: bool) -> IntegerLayout:
    def repack(_bits: int, _k: int, /, **tensors: Any) -> Int4Weight:
        weight = Int4Weight.from_awq(**tensors)
        if is_symmetric and (words := weight.zeros).numel():
            zeros = nibbles.unpack_zeros(words, weight.shape[0])
            _refuse_shifted_zeros(zeros, 4, "zero_point is false", "one of the two is wrong")
        return weight

    if others := sorted(spec.format for spec in layers.specs if spec.format != "int4"):
        raise ValueError(f"some layers are {others[0]}, which is unsupported in AWQ's packing; expected 4 bits")
    return IntegerLayout(repack, _TENSORS, (), layers.specs, scales_transposed=True)


def _refuse_shifted_zeros(zeros: Tensor, bits: int, setting: str, cause: str) -> None:
    """Zero points that vary can only be real ones. Equal ones off the midpoint have been read the wrong way."""
    midpoint = 2 ** (bits - 1)
    if (zero := int(zeros.min())) == int(zeros.max()) != midpoint:
        raise ValueError(f"{setting}, and every zero point reads as {zero}, not {midpoint}; {cause}")
