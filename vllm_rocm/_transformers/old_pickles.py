"""The functions that pickled models of 0.1.0 and 0.2.0 call. `_pickles` finds them under their old names."""

from typing import Any

from torch import nn

from vllm_rocm._runtime import torch_internals
from vllm_rocm._transformers.api import accelerate
from vllm_rocm._transformers.layers.norms import OffsetNorm


def blank_module(ours: Any, original: type) -> Any:
    return object.__new__(ours._over(original))


def blank_norm(ours: Any, original: type, offset: float) -> Any:
    return blank_module(OffsetNorm if offset else ours, original)


def blank_attention(original: type) -> Any:
    """An attention layer now keeps its own class."""
    return object.__new__(original)


def accelerate_at_first_call(module: nn.Module, *arguments: Any) -> None:
    """A hook on the stack of layers. It selects our attention, and is then no longer needed."""
    hooks, _ = torch_internals.hook_tables(module)
    for key in [key for key, hook in hooks.items() if hook is accelerate_at_first_call]:
        del hooks[key]
    accelerate(module)
