"""Whether a call's tensors are the plain kind that a kernel can take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.cards import Card, card_of
from vllm_rocm._runtime.errors import UnsupportedError

_PLAIN = (Tensor, Parameter)
_STRIDED = torch.strided


def autocast_target(tensor: Tensor | None) -> torch.dtype | None:
    """The dtype that autocast would give this operand of a product, if that is not its own."""
    if tensor is None or (device := tensor.device.type) not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return None
    dtype = torch.get_autocast_dtype(device)
    return None if tensor.dtype in (dtype, torch.float64) else dtype


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_plain(tensor: Tensor) -> bool:
    """A subclass of Parameter is plain unless it intercepts torch's functions. vLLM's only pass each call on."""
    kind: Any = type(tensor)
    if kind in _PLAIN:
        return True
    if not issubclass(kind, Parameter) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    intercept = kind.__torch_function__
    return intercept is Parameter.__torch_function__ or intercept.__module__ == "vllm.model_executor.parameter"


def card_for(tensors: Sequence[Tensor | None]) -> Card:
    """The card that can run a call on these tensors, of which the first is not None. Every eager call asks this.

    Raises:
        UnsupportedError: if torch must compute the call.
    """
    device = None
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN and not is_plain(tensor):
            raise UnsupportedError(f"{type(tensor).__name__} is not a plain tensor")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError("autograd needs a gradient")
        if tensor.layout is not _STRIDED or tensor.is_nested:
            raise UnsupportedError("a tensor is sparse or nested")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise UnsupportedError("the tensors are on different devices")
    if reason := torch_internals.why_calls_are_intercepted():
        raise UnsupportedError(reason)
    return card_of(tensors[0])  # type: ignore[arg-type]


def can_stay_opaque(arguments: Sequence[Any]) -> bool:
    """Under torch.compile, whether a call can be one opaque op. Such an op has no gradient and no batching rule."""
    tensors = [a for a in arguments if isinstance(a, Tensor)]
    plain = torch.compiler.is_exporting() or all(is_plain(t) for t in tensors)
    return plain and not needs_gradient(*tensors) and not torch_internals.is_in_a_transform()
