"""AutoRound's own method. Its `packing_format` names the layout of another method."""

import re

from vllm_rocm._transformers.checkpoint.methods.fp8 import require_block_size
from vllm_rocm._transformers.checkpoint.methods.gptq import IntegerLayers, awq_layout, gptq_layout
from vllm_rocm._transformers.checkpoint.methods.integers import WIDTHS, integer_spec, width_of
from vllm_rocm._transformers.checkpoint.methods.layouts import NVFP4_SPEC, Fp8Layout, Layout, Mxfp4Layout, Nvfp4Layout
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, is_in_a_block, reads, text_name
from vllm_rocm._transformers.checkpoint.methods.settings import Settings, matches, word
from vllm_rocm._transformers.checkpoint.methods.writers import read_auto_rounds_activations
from vllm_rocm._weights import mxfp4
from vllm_rocm._weights.block import nvfp4
from vllm_rocm._weights.fp8 import FP8_BY_BLOCK, FP8_BY_ROW
from vllm_rocm._weights.mxfp4 import MXFP4_SPEC
from vllm_rocm._weights.spec import DENSE, WeightSpec

_GPTQ_V1 = ("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2", "auto_round:gptq:tritonv2")
_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2", "auto_round:tritonv2")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_FLOATS = ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")
_MXFP4 = ("mx_fp", "mx_fp4", "mx_fp_rceil")
_NVFP4 = ("nv_fp", "nv_fp4")
_SCHEME = ("bits", "group_size", "sym", "data_type")


@reads("auto-round")
def read_auto_round(settings: Settings) -> Scheme:
    default = _spec(settings)
    also_quantized = read_auto_rounds_activations(settings)
    exceptions: dict[str, WeightSpec] = {}
    is_symmetric = settings.flag("sym")
    extra_config = settings.section("extra_config")
    for name in extra_config.entries:
        layer = extra_config.section(name)
        layer.entries = {key: settings.get(key) for key in _SCHEME} | dict(layer.entries)
        exceptions[text_name(name)] = _spec(layer)
        also_quantized |= read_auto_rounds_activations(layer)
        is_symmetric &= layer.flag("sym")
        layer.refuse_the_rest(_SCHEME)
    patterns = [name for name in exceptions if not re.fullmatch(r"[\w.]+", name)]
    blocks = tuple(text_name(name) for each in settings.names("block_name_to_quantize") for name in each.split(","))

    def spec_of(layer: str) -> WeightSpec:
        layer = text_name(layer)
        if layer in exceptions:
            return exceptions[layer]
        is_quantized = layer.startswith(blocks) if blocks else is_in_a_block(layer)
        matched = (exceptions[pattern] for pattern in patterns if matches(f".*(?:{pattern})", layer))
        return next(matched, default) if is_quantized else DENSE

    layouts = _layouts(settings, {default, *exceptions.values()}, is_symmetric)
    settings.choice("fmt", "e4m3")
    settings.refuse_the_rest({"activation_scheme", "weight_block_size", "regex_config"})
    return Scheme(layouts, spec_of, also_quantized)


def _spec(settings: Settings) -> WeightSpec:
    bits = settings.get("bits")
    if bits in (16, 32):
        return DENSE
    kind = settings.choice("data_type", "int", "int_sym", "int_asym", "fp", "fp8", *_MXFP4, *_NVFP4)
    if kind in ("fp", "fp8"):
        settings.required_choice("bits", "8")
        if isinstance(settings.get("group_size"), list):
            require_block_size(settings, "group_size")
            return FP8_BY_BLOCK
        settings.choice("group_size", "0", "-1")
        return FP8_BY_ROW
    if kind in (*_MXFP4, *_NVFP4):
        settings.bits("bits", among=[4])
        settings.required_choice("group_size", str(mxfp4.GROUP if kind in _MXFP4 else nvfp4.GROUP))
        return MXFP4_SPEC if kind in _MXFP4 else NVFP4_SPEC
    return integer_spec(settings.bits("bits", among=WIDTHS), settings.group_size("group_size", default=128))


def _layouts(settings: Settings, specs: set[WeightSpec], is_symmetric: bool) -> tuple[Layout, ...]:
    # Older releases wrote the packing as the backend.
    key = "packing_format" if settings.get("packing_format") or word(settings.get("backend")) == "auto" else "backend"
    packing = settings.choice(key, *_GPTQ_V1, *_GPTQ_V2, *_AWQ, *_FLOATS) or _GPTQ_V1[0]
    settings.get("backend")
    layouts: list[Layout] = []
    if integer_specs := set(filter(width_of, specs)):
        if packing in _FLOATS:
            raise settings.unsupported(key, "GPTQ's or AWQ's for layers of integers")
        layers = IntegerLayers(settings, 4)
        layers.specs = integer_specs
        is_awq = packing in _AWQ
        layouts.append(
            awq_layout(layers, is_symmetric) if is_awq else gptq_layout(layers, is_symmetric, packing in _GPTQ_V2)
        )
    if specs & {FP8_BY_ROW, FP8_BY_BLOCK}:
        layouts.append(Fp8Layout(["tensor", "channel", "block"]))
    if MXFP4_SPEC in specs:
        layouts.append(Mxfp4Layout())
    if NVFP4_SPEC in specs:
        layouts.append(Nvfp4Layout("weight_packed", "weight_global_scale", divides=True))
    return tuple(layouts)
