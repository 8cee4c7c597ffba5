"""Tells whether a tensor has been written to, without reading its values."""

from typing import TypeGuard

from torch import Tensor
from torch.nn import Parameter

from vllm_rocm._runtime import torch_internals


def can_watch(value: object) -> TypeGuard[Tensor]:
    """Only memory from torch's allocators takes the mark. Under a torch.func transform, a tensor may have none."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, Parameter) or value.is_meta:
        return False
    return not torch_internals.is_in_a_transform() and value.untyped_storage().resizable()


class WriteWatch:
    """A tensor's version misses a write through `.data` or NumPy, and one made in inference mode has none.

    So this marks its storage as copy-on-write. torch clears that mark when anything asks for a writable address, and
    copies nothing, since the storage has no other owner.
    """

    def __init__(self, tensor: Tensor) -> None:
        torch_internals.mark_copy_on_write(tensor)
        self._view = _view_of(tensor)

    def has_seen_a_write(self, tensor: Tensor) -> bool:
        """`tensor` is the one that is watched. An assignment to its `.data` counts too."""
        is_marked = torch_internals.is_copy_on_write(tensor)
        return not is_marked or _view_of(tensor) != self._view


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
