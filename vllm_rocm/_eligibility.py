"""Whether a call's tensors are the plain kind that a kernel can take."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from vllm_rocm._cards import Card, card_of

HALVES = (torch.float16, torch.bfloat16)
_PLAIN = (Tensor, Parameter)
_STRIDED = torch.strided
_in_transform = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast_target(tensor: Tensor | None) -> torch.dtype | None:
    """The dtype that autocast would give this operand of a product, if that is not its own."""
    if tensor is None or (device := tensor.device.type) not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return None
    dtype = torch.get_autocast_dtype(device)
    return None if tensor.dtype in (dtype, torch.float64) else dtype


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _is_plain_subclass(kind: type) -> bool:
    """As vLLM's parameter classes are: they add loaders, and leave the data alone."""
    return issubclass(kind, Parameter) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def card_for(first: Tensor, *others: Tensor | None) -> Card | str:
    """The card that can run a call on these tensors, or why it is torch's. This is on every eager call's path."""
    device = None
    for tensor in (first, *others):
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN and not _is_plain_subclass(type(tensor)):
            return f"{type(tensor).__name__} is not a plain tensor"
        if tensor.requires_grad and torch.is_grad_enabled():
            return "autograd needs a gradient"
        if tensor.layout is not _STRIDED or tensor.is_nested:
            return "a tensor is sparse or nested"
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            return "the tensors are on different devices"
    if _in_transform() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode autograd is active"
    if _jit_tracing():
        return "torch.jit is tracing"
    return card_of(first)


def compiles_as_op(*tensors: Tensor | None) -> bool:
    """Under torch.compile: whether to leave the call as one opaque op, rather than trace torch's own."""
    plain = all(
        t is None or type(t) in _PLAIN or _is_plain_subclass(type(t)) or torch.compiler.is_exporting() for t in tensors
    )
    return plain and not needs_gradient(*tensors) and not torch._C._are_functorch_transforms_active()
