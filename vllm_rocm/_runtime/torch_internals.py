"""Every private name of torch that we use, so that a new release of torch has one file to be checked against.

The exception is what `nn.Module` offers its subclasses, such as `_parameters`, `_modules` and `_apply`.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_in_a_transform = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
count_dispatch_modes = torch._C._len_torch_dispatch_stack
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
assert_on_device = torch._assert_async
built_in_sdpa = torch._C._nn.scaled_dot_product_attention
zero_all = torch._foreach_zero_
copy_all = torch._foreach_copy_

_function_modes_are_on = torch._C._is_torch_function_mode_enabled


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def writes_an_argument(op: Any) -> bool:
    """For an overload of an op."""
    return op._schema.is_mutable


def why_calls_are_intercepted() -> str | None:
    """Why every op must go through torch now, whatever its tensors are."""
    if is_in_a_transform() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode autograd is active"
    # A default device is such a mode too, and changes only where new tensors go.
    if _function_modes_are_on() and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()):
        return "a TorchFunctionMode is active"
    return "torch.jit is tracing" if is_jit_tracing() else None


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks before its forward and after it, by their handles' ids."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hook_tables() -> tuple[dict[int, Any], dict[int, Any]]:
    """The same, for the hooks that every module has."""
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def hooks_of(module: nn.Module) -> Iterator[Any]:
    for table in hook_tables(module):
        yield from table.values()


def current_stream_handle(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def call_once_the_gpu_starts(function: Callable[[], None]) -> None:
    torch.cuda._lazy_call(function)


def mark_copy_on_write(tensor: Tensor) -> None:
    """The clone is dropped at once, so the storage keeps one owner, and a write will copy nothing."""
    torch._lazy_clone(tensor)


def is_copy_on_write(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
