"""The fp8 checkpoints of NVIDIA's ModelOpt."""

from vllm_rocm._transformers.checkpoint.methods.layouts import Fp8Layout
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, Wildcards, is_in_a_block, quantized_values, reads
from vllm_rocm._transformers.checkpoint.methods.settings import Settings
from vllm_rocm._weights.fp8 import BLOCK, FP8_BY_BLOCK, FP8_BY_ROW
from vllm_rocm._weights.spec import DENSE, WeightSpec

# What shares a scale, for each algorithm.
_GRANULARITIES = {"FP8": "tensor", "FP8_PER_CHANNEL_PER_TOKEN": "channel", "FP8_PB_WO": "block"}


@reads("modelopt")
def read_modelopt(settings: Settings) -> Scheme:
    """config.json holds the settings in one flat object. hf_quant_config.json holds them under `quantization`."""
    nested = settings.section("quantization")
    sources = [each for each in (settings, nested) if each.get("quant_algo") is not None] or [settings]
    algorithm, *others = (each.required_choice("quant_algo", *_GRANULARITIES) for each in sources)
    if others not in ([], [algorithm]):
        raise ValueError(f"quant_algo is both {algorithm} and {others[0]}; correct the one that is wrong")
    granularity = _GRANULARITIES[algorithm]
    names: list[str] = []
    rounds_cache = False
    for each in (settings, nested):
        names += each.names("ignore") + each.names("exclude_modules")
        rounds_cache |= bool(each.get("kv_cache_scheme", "kv_cache_quant_algo"))
        if granularity == "block":
            each.choice("group_size", str(BLOCK))
        # The config groups only spell the algorithm out.
        each.refuse_the_rest({"config_groups", "group_size", "kv_cache_quantized_layers", "kv_cache_schema_version"})
    skipped = Wildcards(names)

    def spec_of(layer: str) -> WeightSpec:
        if layer in skipped or not is_in_a_block(layer):
            return DENSE
        return FP8_BY_BLOCK if granularity == "block" else FP8_BY_ROW

    also_quantized = quantized_values(activations=granularity != "block", kv_cache=rounds_cache)
    return Scheme((Fp8Layout([granularity]),), spec_of, also_quantized)
