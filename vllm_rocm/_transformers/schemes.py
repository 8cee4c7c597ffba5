"""What a checkpoint's quantization settings mean, and which tensors make up each of its layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_rocm._weights.int4 import Int4Weight

_GPTQ_TENSORS = ("qweight", "qzeros", "scales")


@dataclass(frozen=True)
class Scheme:
    """The names are those of `convert`'s arguments. A layer is quantized if it has the first."""

    convert: Callable[..., Int4Weight]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


def scheme_of(settings: object) -> Scheme:
    settings = _table("quantization_config", settings)
    method = _word(settings.get("quant_method"))
    if method not in _READERS:
        raise ValueError(f"quant_method is {settings.get('quant_method')!r}; expected {', '.join(_READERS)}")
    return _READERS[method](settings)


def _gptq(settings: Mapping[str, Any]) -> Scheme:
    _require_four_bits("bits", settings.get("bits"))
    layouts = {_word(settings[key]) for key in ("checkpoint_format", "format") if settings.get(key) is not None}
    if _flag(settings, "is_marlin_format", False):
        layouts.add("marlin")
    if len(layouts) > 1 or not layouts <= {"gptq", "gptq_v2"}:
        raise ValueError(f"the checkpoint_format is {' and '.join(sorted(layouts))}; expected gptq or gptq_v2")

    def convert(**tensors: Any) -> Int4Weight:
        return Int4Weight.from_gptq(**tensors, v2="gptq_v2" in layouts)

    if _flag(settings, "desc_act", False):
        return Scheme(convert, (*_GPTQ_TENSORS, "g_idx"))
    return Scheme(convert, _GPTQ_TENSORS, ("g_idx",))


def _awq(settings: Mapping[str, Any]) -> Scheme:
    _require_four_bits("bits", settings.get("bits", settings.get("w_bit")))
    for key in ("version", "format", "checkpoint_format"):
        if settings.get(key) is not None and _word(settings[key]) != "gemm":
            raise ValueError(f"AWQ's {key} is {settings[key]!r}; expected gemm")
    return Scheme(Int4Weight.from_awq, _GPTQ_TENSORS)


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    for key in ("transform_config", "kv_cache_scheme"):
        if settings.get(key):
            raise ValueError(f"it has a {key}; only plain weight quantization loads")
    needs = []
    for name, value in _table("config_groups", settings.get("config_groups")).items():
        group = _table(name, value)
        weights = _table(f"{name}.weights", group.get("weights"))
        _require_four_bits(f"{name}'s num_bits", weights.get("num_bits"))
        if _word(weights.get("type", "int")) != "int":
            raise ValueError(f"{name}'s weights are of type {weights['type']!r}; expected int")
        if group.get("input_activations") or group.get("output_activations"):
            raise ValueError(f"{name} quantizes activations; only plain weight quantization loads")
        if (layout := _word(group.get("format") or settings.get("format"))) != "pack-quantized":
            raise ValueError(f"{name}'s format is {layout}; expected pack-quantized")
        needs.append(
            {
                "weight_zero_point": not _flag(weights, "symmetric", True),
                "weight_g_idx": _word(weights.get("actorder")) in ("group", "dynamic", "true"),
            }
        )

    def convert(weight_shape: Any = None, weight_g_idx: Any = None, **tensors: Any) -> Int4Weight:
        return Int4Weight.from_compressed_tensors(**tensors, g_idx=weight_g_idx)

    needed = (name for name in needs[0] if all(need[name] for need in needs))
    return Scheme(convert, ("weight_packed", "weight_scale", *needed), (*needs[0], "weight_shape"))


_READERS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}


def _require_four_bits(name: str, bits: object) -> None:
    if bits != 4:
        raise ValueError(f"{name} is {bits!r}; only 4-bit weights load, so it must be the number 4")


def _table(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not value:
        raise ValueError(f"{name} is {value!r}; expected a JSON object with entries")
    return value


def _flag(settings: Mapping[str, Any], name: str, default: bool) -> bool:
    value = settings.get(name)
    if value not in (None, True, False):
        raise ValueError(f"{name} is {value!r}; expected true or false")
    return default if value is None else bool(value)


def _word(value: object) -> str:
    return str(value).strip().lower()
