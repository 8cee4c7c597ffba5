"""Tells the code of torch, of transformers and of ours from code that a user has put in its place.

No public fact says whose a function is: `functools.wraps` gives a wrapper the name and the module of what it wraps.
"""

import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

_STOCK_PACKAGES = ("torch", "transformers", "kernels", "vllm_rocm")  # transformers takes decorators from kernels.
# On a GPU, `from_pretrained` gives some layers a kernel from these repositories, which computes what the layer does.
_STOCK_HUB_KERNELS = ("kernels-community/", "Atlas-Inference/gdn")


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone has replaced `forward` on this instance, so that its class no longer decides what it computes."""
    state = module.__dict__
    hook = getattr(state.get("forward"), "func", None)
    is_device_hook = "_old_forward" in state and getattr(hook, "__module__", "").startswith("accelerate.")
    forward = state.get("_old_forward" if is_device_hook else "forward")
    return forward is not None and not is_class_forward(module, forward)


def is_class_forward(module: nn.Module, method: object) -> bool:
    if not isinstance(method, types.MethodType) or method.__self__ is not module:
        return False
    return method.__func__ is type(module).forward or _is_stock_hub_kernel(_package_of(method.__func__))


def is_stock(function: Any) -> bool:
    """Whether the function, and each one that it wraps, is torch's, transformers' or ours."""
    if isinstance(function, nn.Module):
        function = function.forward
    return all(map(is_stock_code, wrapped_functions(function)))


def is_stock_code(function: Any) -> bool:
    package = _package_of(function)
    return package in _STOCK_PACKAGES or _is_stock_hub_kernel(package)


def module_of(function: Any) -> str:
    """The name of the module whose source holds the function. It is empty for any other callable."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _package_of(function: Any) -> str:
    return module_of(function).partition(".")[0]


def _is_stock_hub_kernel(package: str) -> bool:
    loaded = sys.modules["kernels"].get_loaded_kernels() if "kernels" in sys.modules else ()
    sources = (each.repo_info for each in loaded if each.module.__name__ == package)
    return any(source is not None and source.repo_id.startswith(_STOCK_HUB_KERNELS) for source in sources)


def wrapped_functions(function: Any) -> Iterator[Any]:
    """The function, and then each one that it wraps."""
    function = getattr(function, "__func__", function)
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def methods_of(kind: type, base: type = nn.Module) -> Iterator[types.FunctionType]:
    """The undecorated functions that a class adds to `base`, apart from its constructors."""
    for owner in kind.__mro__:
        for name, member in vars(owner).items() if owner not in base.__mro__ else ():
            function = getattr(member, "__func__", member)
            while isinstance(function, types.FunctionType) and hasattr(function, "__wrapped__"):
                function = function.__wrapped__
            if isinstance(function, types.FunctionType) and name != "__init__":
                yield function


def names_in(function: types.FunctionType) -> tuple[str, ...]:
    """The globals and attributes that its code uses. Only ask this where transformers declares nothing that will do."""
    return function.__code__.co_names
