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


def aligned_copy(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also moves a contiguous tensor that starts at an odd address."""
    return tensor.clone(memory_format=torch.contiguous_format)
