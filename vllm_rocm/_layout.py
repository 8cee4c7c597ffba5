"""The memory layouts that kernels take."""

from collections.abc import Sequence

import torch
from torch import Tensor


def has_even_rows(shape: Sequence[int], strides: Sequence[int], multiple: int) -> bool:
    """Whether the rows are adjacent elements, one stride apart, and that stride a multiple of `multiple`."""
    if strides[-1] != 1 and shape[-1] != 1:
        return False
    expected = None
    for size, stride in zip(reversed(shape[:-1]), reversed(strides[:-1]), strict=True):
        if size != 1:
            if stride % multiple or expected not in (None, stride):
                return False
            expected = size * stride
    return True


def has_aligned_rows(tensor: Tensor, nbytes: int) -> bool:
    """Whether the rows are adjacent elements that each start at a multiple of `nbytes`, with any outer strides."""
    *outer, last = tensor.stride()
    multiple = max(1, nbytes // tensor.element_size())
    return (
        last == 1
        and not tensor.data_ptr() % nbytes
        and not any(s % multiple and n > 1 for s, n in zip(outer, tensor.shape, strict=False))
    )


def aligned_copy(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also moves a contiguous tensor that starts at an odd address."""
    return tensor.clone(memory_format=torch.contiguous_format)


def share_elements(a: Tensor, b: Tensor) -> bool:
    """Exact but slow when the two view one storage, so it is for paths that copy anyway."""
    if type(a) is not Tensor or type(b) is not Tensor or a.is_meta or torch._C._are_functorch_transforms_active():
        return a is b
    storage = a.untyped_storage()
    if storage.data_ptr() != b.untyped_storage().data_ptr() or not a.numel() or not b.numel():
        return False
    marks = torch.zeros(storage.nbytes(), dtype=torch.bool, device="cpu")

    def bytes_of(t: Tensor) -> Tensor:
        size = t.element_size()
        return marks.as_strided((*t.shape, size), (*(size * s for s in t.stride()), 1), size * t.storage_offset())

    bytes_of(a).fill_(True)
    return bool(bytes_of(b).any())
