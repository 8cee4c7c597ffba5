"""The `gptq` and `awq` methods, which share their tensors' names and most of their settings."""

from typing import Any

import torch
from torch import Tensor

from vllm_rocm._transformers.checkpoint.methods.layouts import Int4Layout
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, is_in_a_block, reads
from vllm_rocm._transformers.checkpoint.methods.settings import Settings, matches, word
from vllm_rocm._transformers.checkpoint.methods.writers import read_auto_rounds_activations, read_quarks_export
from vllm_rocm._weights import nibbles
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.spec import DENSE, WeightSpec, int4_spec

_TENSORS = ("qweight", "qzeros", "scales")


@reads("gptq")
def read_gptq(settings: Settings) -> Scheme:
    settings.require_four_bits("bits", "wbits")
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
    borrows = not is_v2 and any("gptqmodel" in word(writer) for writer in writers)
    settings.get("backend")
    layers = Int4Layers(settings)
    layout = gptq_layout(layers, settings.flag("sym"), is_v2, borrows=borrows, has_order=settings.flag("desc_act"))
    return _scheme(settings, layout, layers)


@reads("awq")
def read_awq(settings: Settings) -> Scheme:
    settings.require_four_bits("bits", "w_bit")
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, "gemm")
    if word(backend := settings.get("backend")) == word("llm-awq"):
        raise ValueError(f"backend is {backend!r}, whose layout is unsupported")
    settings.get("sym", "desc_act")  # transformers writes GPTQ's defaults into these, and AWQ ignores them.
    settings.section("meta").refuse_a_change_of_meaning()
    settings.choice("pack_method", "reorder")
    read_quarks_export(settings).choice("pack_method", "reorder")
    layers = Int4Layers(settings)
    return _scheme(settings, awq_layout(layers, not settings.flag("zero_point", True)), layers)


def _scheme(settings: Settings, layout: Int4Layout, layers: "Int4Layers") -> Scheme:
    settings.choice("packing_format", "auto_round:auto_gptq", "auto_round:auto_awq")
    settings.choice("data_type", "int", "int_sym")
    also_quantized = read_auto_rounds_activations(settings)
    settings.refuse_the_rest()
    return Scheme((layout,), layers.spec_of, also_quantized)


class Int4Layers:
    """The settings that say which layers are quantized, and in groups of what size."""

    def __init__(self, settings: Settings) -> None:
        settings.choice("pack_dtype", "int32")
        self.group_size = settings.group_size("group_size", "q_group_size", default=128)
        self.has_head = settings.flag("lm_head")
        self.skipped = settings.names("modules_to_not_convert")
        self.chosen = tuple(settings.names("modules_in_block_to_quantize"))
        self.overrides: dict[str, int] = {}  # A group size for each pattern, or 0 where it is not int4.
        self.notes = ""
        dynamic = settings.section("dynamic")
        for pattern in dynamic.entries:
            if pattern.startswith("-:"):
                self.overrides[pattern[2:]] = 0
                continue
            override = dynamic.section(pattern)
            if (bits := override.get("bits", default=4)) != 4:
                self.notes = f"dynamic gives {bits!r} bits to the layers that match {pattern!r}"
            group_size = override.group_size("group_size", default=self.group_size)
            self.overrides[pattern.removeprefix("+:")] = group_size if bits == 4 else 0
            read_auto_rounds_activations(override)
            override.choice("data_type", "int", "int_sym", "fp", "float")
            override.refuse_the_rest({"sym", "desc_act"})
        self.group_sizes = frozenset({self.group_size, *self.overrides.values()})

    def spec_of(self, layer: str) -> WeightSpec:
        if is_in_a_block(layer):
            is_chosen = not self.chosen or layer.endswith(self.chosen)
        else:
            is_chosen = self.has_head and layer.endswith("lm_head")
        if not is_chosen or any(name in layer for name in self.skipped):
            return DENSE
        sizes = (size for pattern, size in self.overrides.items() if matches(pattern, layer))
        return int4_spec(next(sizes, self.group_size))


def gptq_layout(
    layers: Int4Layers, is_symmetric: bool, is_v2: bool, *, borrows: bool = False, has_order: bool = False
) -> Int4Layout:
    """Version 1 stores each zero point less one. With `borrows`, a zero point of 0 took that from its neighbour."""

    def repack(qzeros: Tensor, **tensors: Any) -> Int4Weight:
        qzeros = qzeros + 0x11111111 if borrows and qzeros.dtype == torch.int32 else qzeros
        weight = Int4Weight.from_gptq(qzeros=qzeros, **tensors, v2=is_v2 or borrows)
        if is_symmetric:
            _refuse_shifted_zeros(weight, "sym is true", "the checkpoint_format is probably wrong")
        return weight

    required = (*_TENSORS, "g_idx") if has_order else _TENSORS
    return Int4Layout(repack, required, ("g_idx",), layers.group_sizes, layers.notes, scales_transposed=True)


def awq_layout(layers: Int4Layers, is_symmetric: bool) -> Int4Layout:
    def repack(**tensors: Any) -> Int4Weight:
        weight = Int4Weight.from_awq(**tensors)
        if is_symmetric:
            _refuse_shifted_zeros(weight, "zero_point is false", "one of the two is wrong")
        return weight

    return Int4Layout(repack, _TENSORS, (), layers.group_sizes, layers.notes, scales_transposed=True)


def _refuse_shifted_zeros(weight: Int4Weight, setting: str, cause: str) -> None:
    """Zero points that vary can only be real ones. Equal ones that are not 8 have been read the wrong way."""
    if (words := weight.zeros).numel():
        zeros = nibbles.unpack_zeros(words, weight.shape[0])
        if zeros.min() == zeros.max():
            raise ValueError(f"{setting}, and every zero point reads as {int(zeros.min())}, not 8; {cause}")
