"""Tells whether a tensor has been written to, without reading its values."""

import torch
from torch import Tensor


class WriteWatch:
    """A tensor's version misses a write through `.data` or NumPy, and one made in inference mode has none.

    So this marks its storage as copy-on-write. torch clears that mark when anything asks for a writable address, and
    copies nothing, since the storage has no other owner.
    """

    def __init__(self, tensor: Tensor) -> None:
        torch._lazy_clone(tensor)
        self._view = _view_of(tensor)

    def has_seen_a_write(self, tensor: Tensor) -> bool:
        """`tensor` is the one that is watched. An assignment to its `.data` counts too."""
        is_marked = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
        return not is_marked or _view_of(tensor) != self._view


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
