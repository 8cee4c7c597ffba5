"""What the pickle of a model that 0.1.0 accelerated names. `_pickled_names` gives this module its old paths."""

from typing import Any

from torch import nn

from vllm_rocm._transformers import norms
from vllm_rocm._transformers.accelerate import accelerate
from vllm_rocm._transformers.classes import blank

_PlainNorm = norms.PlainNorm
_GatedNorm = norms.SiluGatedNorm


def _blank(*arguments: Any) -> Any:
    """An attention layer's argument is its class. A norm's are our class, its own, and the weight's offset."""
    if len(arguments) == 1:
        return object.__new__(arguments[0])
    ours, original, offset = arguments
    return blank(norms.OffsetNorm if offset else ours, original)


def _begin_pass(module: nn.Module, *_: Any) -> None:
    """A hook on the stack of layers. It selects our attention, and is then no longer needed."""
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _begin_pass]:
        del module._forward_pre_hooks[key]
    accelerate(module)
