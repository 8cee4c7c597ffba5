"""The `fp8` and `fbgemm_fp8` methods."""

import re
from collections.abc import Callable

from vllm_rocm._transformers.checkpoint.methods.layouts import Fp8Layout
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, is_in_a_block, quantized_values, reads, text_name
from vllm_rocm._transformers.checkpoint.methods.settings import Settings, matches
from vllm_rocm._transformers.checkpoint.methods.writers import read_auto_rounds_activations, read_quarks_export
from vllm_rocm._weights.fp8 import BLOCK, FP8_BY_BLOCK, FP8_BY_ROW
from vllm_rocm._weights.spec import DENSE, WeightSpec

# The tensors show what these say.
_HARMLESS = ("modules_to_convert", "expert_dtype", "weight_per_tensor", "act_per_tensor", "group_size", "sym")


@reads("fp8")
def read_fp8(settings: Settings) -> Scheme:
    settings.choice("fmt", "e4m3")
    settings.choice("bits", "8")
    settings.choice("data_type", "fp", "fp8")
    read_quarks_export(settings)
    settings.choice("activation_scheme", "dynamic", "static")
    has_exponent_scales = settings.choice("scale_fmt", "float", "ue8m0") == "ue8m0"
    if has_blocks := settings.get("weight_block_size") is not None:
        require_block_size(settings, "weight_block_size")
        granularities = ["block"]
    else:
        # Without the entry, vLLM takes a scale for each tensor, and transformers one for each block.
        granularities = ["tensor", "channel"] + ["block"] * ("weight_block_size" not in settings.entries)
    also_quantized = quantized_values(activations=True, kv_cache=settings.get("kv_cache_scheme"))
    also_quantized |= read_auto_rounds_activations(settings)
    spec_of = _unless_skipped(settings, FP8_BY_BLOCK if has_blocks else FP8_BY_ROW)
    settings.refuse_the_rest(_HARMLESS)
    return Scheme((Fp8Layout(granularities, has_exponent_scales),), spec_of, also_quantized)


@reads("fbgemm_fp8")
def read_fbgemm_fp8(settings: Settings) -> Scheme:
    spec_of = _unless_skipped(settings, FP8_BY_ROW)
    settings.refuse_the_rest(["activation_scale_ub"])
    return Scheme((Fp8Layout(["channel"]),), spec_of, quantized_values(activations=True))


def require_block_size(settings: Settings, name: str) -> None:
    if settings.get(name) not in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"):
        raise settings.unsupported(name, [BLOCK, BLOCK])


def _unless_skipped(settings: Settings, spec: WeightSpec) -> Callable[[str], WeightSpec]:
    """An entry names a layer, a module that holds it or the end of its name, and may be a pattern."""
    keys = "modules_to_not_convert", "ignored_layers", "ignore"
    entries = [text_name(name) for key in keys for name in settings.names(key)]
    # A list may have thousands of plain names, which are too slow to match as patterns.
    names = tuple(entry for entry in entries if re.fullmatch(r"[\w.]+", entry))
    parents = tuple(f"{name.removesuffix('.')}." for name in names)
    patterns = [rf"(?:{entry})(?:\.|$|(?<=\.))" for entry in set(entries) - set(names)]

    def spec_of(layer: str) -> WeightSpec:
        layer = text_name(layer)
        is_skipped = layer.endswith(names) or layer.startswith(parents) or any(matches(p, layer) for p in patterns)
        return spec if is_in_a_block(layer) and not is_skipped else DENSE

    return spec_of
