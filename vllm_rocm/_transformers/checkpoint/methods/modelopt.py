"""The fp8 and NVFP4 checkpoints of NVIDIA's ModelOpt."""

from typing import NamedTuple

from vllm_rocm._transformers.checkpoint.methods.layouts import NVFP4_SPEC, Fp8Layout, Layout, Nvfp4Layout
from vllm_rocm._transformers.checkpoint.methods.schemes import (
    Scheme,
    Wildcards,
    is_in_a_block,
    quantized_values,
    reads,
    text_name,
)
from vllm_rocm._transformers.checkpoint.methods.settings import Settings
from vllm_rocm._weights.block import nvfp4
from vllm_rocm._weights.fp8 import FP8_BY_BLOCK, FP8_BY_ROW
from vllm_rocm._weights.row_major import WHOLE_ROW
from vllm_rocm._weights.spec import DENSE, WeightSpec


class _Algorithm(NamedTuple):
    spec: WeightSpec
    rounds_activations: bool
    granularity: str | None = None  # What shares an fp8 scale.


_ALGORITHMS = {
    "FP8": _Algorithm(FP8_BY_ROW, True, "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(FP8_BY_ROW, True, "channel"),
    "FP8_PB_WO": _Algorithm(FP8_BY_BLOCK, False, "block"),
    "NVFP4": _Algorithm(NVFP4_SPEC, True),
    "W4A16_NVFP4": _Algorithm(NVFP4_SPEC, False),
}
_MIXED = "MIXED_PRECISION"  # `quantized_layers` then has each layer's algorithm.
# The config groups only spell the algorithm out.
_HARMLESS = (
    "config_groups",
    "group_size",
    "kv_cache_quantized_layers",
    "kv_cache_schema_version",
    "kv_cache_deployment_supported",
)


@reads("modelopt")
def read_modelopt(settings: Settings) -> Scheme:
    """config.json holds the settings in one flat object. hf_quant_config.json holds them under `quantization`."""
    nested = settings.section("quantization")
    sources = [each for each in (settings, nested) if each.get("quant_algo") is not None] or [settings]
    name, *others = (each.required_choice("quant_algo", *_ALGORITHMS, _MIXED) for each in sources)
    if others not in ([], [name]):
        raise ValueError(f"quant_algo is both {name} and {others[0]}; correct the one that is wrong")
    default = _ALGORITHMS.get(name)
    by_layer: dict[str, _Algorithm] = {}
    names: list[str] = []
    rounds_cache = False
    for each in (settings, nested):
        names += each.names("ignore") + each.names("exclude_modules")
        rounds_cache |= bool(each.get("kv_cache_scheme", "kv_cache_quant_algo"))
        if default is None:
            by_layer |= _layers_algorithms(each.section("quantized_layers"))
        else:
            _require_group_size(each, default)
        each.refuse_the_rest(_HARMLESS)
    if default is None and not by_layer:
        raise ValueError(f"quant_algo is {_MIXED}, and no quantized_layers say which layer has which algorithm")
    skipped = Wildcards(names)

    def spec_of(layer: str) -> WeightSpec:
        if default is not None:
            return DENSE if layer in skipped or not is_in_a_block(layer) else default.spec
        # An entry may name all of a layer's experts.
        steps = text_name(layer).split(".")
        enclosing = (".".join(steps[:count]) for count in range(len(steps), 0, -1))
        return next((by_layer[each].spec for each in enclosing if each in by_layer), DENSE)

    algorithms = set(by_layer.values()) if default is None else {default}
    rounds_activations = any(algorithm.rounds_activations for algorithm in algorithms)
    return Scheme(
        _layouts(algorithms), spec_of, quantized_values(activations=rounds_activations, kv_cache=rounds_cache)
    )


def _require_group_size(settings: Settings, algorithm: _Algorithm) -> None:
    if algorithm.spec.group_size != WHOLE_ROW:
        settings.choice("group_size", str(nvfp4.GROUP if algorithm.spec == NVFP4_SPEC else algorithm.spec.group_size))


def _layers_algorithms(layers: Settings) -> dict[str, _Algorithm]:
    algorithms = {}
    for name in layers.entries:
        layer = layers.section(name)
        algorithm = algorithms[text_name(name)] = _ALGORITHMS[layer.required_choice("quant_algo", *_ALGORITHMS)]
        _require_group_size(layer, algorithm)
        layer.refuse_the_rest({"group_size"})
    return algorithms


def _layouts(algorithms: set[_Algorithm]) -> tuple[Layout, ...]:
    layouts: list[Layout] = []
    if granularities := {algorithm.granularity for algorithm in algorithms if algorithm.granularity}:
        layouts.append(Fp8Layout(granularities))
    if any(algorithm.spec == NVFP4_SPEC for algorithm in algorithms):
        layouts.append(Nvfp4Layout("weight", "weight_scale_2", divides=False))
    return tuple(layouts)
