"""Changes a module's class in place, so that hooks, ties and references to the module keep working."""

import functools
import types
from typing import Any

from torch import nn

from vllm_rocm import _pickles
from vllm_rocm._transformers.layers.stock_code import is_class_forward

# Where an instance may hold its class's `forward`: the accelerate library's hooks keep it in `_old_forward`.
_FORWARD_SLOTS = ("forward", "_old_forward")


class Subclassed:
    """Goes before a module's original class, whose name and attributes the module keeps."""

    _original: Any
    _after: tuple[type, ...] = ()  # Classes of ours that go after it.

    @classmethod
    def _over(cls: Any, original: type) -> Any:
        return _subclass(cls, original)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle can't find by name a class that was made at run time.
        ours, original, *_ = type(self).__bases__
        return _pickles.restore, (_pickles.name_of(ours), original), self.__getstate__()  # type: ignore[attr-defined]


@functools.cache
def _subclass(ours: Any, original: Any) -> Any:
    # transformers reads a model's `__module__` to tell its own code from custom code.
    attributes = {"_original": original, "__module__": original.__module__}
    return type(original.__name__, (ours, original, *ours._after), attributes)


def extend_class(module: Any, ours: Any) -> None:
    change_class(module, ours._over(module.__class__))


def change_class(module: nn.Module, new: Any) -> None:
    stale = [slot for slot in _FORWARD_SLOTS if is_class_forward(module, module.__dict__.get(slot))]
    module.__class__ = new
    for slot in stale:
        module.__dict__[slot] = types.MethodType(new.forward, module)
