"""Settings that a writer puts under any method: those of AutoRound and Quark, and our own name."""

from collections.abc import Mapping
from typing import Any

from vllm_rocm._transformers.checkpoint.methods.schemes import quantized_values
from vllm_rocm._transformers.checkpoint.methods.settings import Settings

PRODUCER = "vllm_rocm"


def is_ours(quantization: Mapping[str, Any]) -> bool:
    """Whether we saved the checkpoint with these settings. Version 0.2.0 wrote the name alone."""
    return quantization.get("producer") in (PRODUCER, {"name": PRODUCER})


def read_auto_rounds_activations(settings: Settings) -> frozenset[str]:
    """What they quantize beside the weights. We round neither, so how they would does not matter."""
    settings.get("act_data_type", "act_dynamic", "act_group_size", "act_sym")
    settings.get("static_kv_granularity", "static_attention_granularity")
    rounds_inputs = settings.get("act_bits", default=16) not in (16, 32)
    rounds_cache = settings.get("static_kv_dtype", "static_attention_dtype")
    return quantized_values(activations=rounds_inputs, kv_cache=rounds_cache)


def read_quarks_export(settings: Settings) -> Settings:
    """Returns the section, whose `pack_method` matters only to integers."""
    export = settings.section("export")
    export.choice("weight_format", "real_quantized")
    export.refuse_the_rest({"kv_cache_group", "min_kv_scale", "pack_method", "weight_merge_groups"})
    return export
