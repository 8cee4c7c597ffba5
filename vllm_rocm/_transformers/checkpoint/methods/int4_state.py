"""Folders that hold `Int4Weight`s by their own keys, as `save_pretrained` wrote them with 0.1.0."""

from typing import Any

from torch import Tensor

from vllm_rocm._transformers.checkpoint.methods.integers import IntegerLayout
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme
from vllm_rocm._weights.int4 import Int4Weight

_KEYS = ("packed", "format_version", "scales", "zeros", "order")
_PREFIX = "int4_"


def _convert(_bits: int, _k: int, /, **tensors: Tensor) -> Int4Weight:
    return Int4Weight.from_state_dict(tensors, _PREFIX)


SCHEME = Scheme((IntegerLayout(_convert, tuple(_PREFIX + key for key in _KEYS)),))


def adopt(stored: dict[str, Any]) -> Scheme | None:
    """If the folder is one of these, renames its tensors to be parts of their layers, as other formats' are."""
    if not any(name.endswith(".weight.format_version") for name in stored):
        return None
    for name in list(stored):
        layer, _, key = name.rpartition(".weight.")
        if layer and key in _KEYS:
            stored[f"{layer}.{_PREFIX}{key}"] = stored.pop(name)
    return SCHEME
