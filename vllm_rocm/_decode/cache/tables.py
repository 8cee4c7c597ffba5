"""Block tables and slots. A sequence's table lists its visible positions, so padding needs no mask."""

import torch
from torch import Tensor

_LEAST_KEYS = 256


def table_width(keys: int) -> int:
    """The width for so many keys: a power of two, or one and a half times one.

    Attention splits its keys by this width. It depends on nothing else, so neither do a token's bits.
    """
    power = max(1 << (keys - 1).bit_length(), _LEAST_KEYS)
    return power // 4 * 3 if _LEAST_KEYS < keys <= power // 4 * 3 else power


def blocks_of(positions: Tensor, numbers: Tensor, sequences: int, wraps_at: int | None) -> Tensor:
    """The block of each position, in the sequence of that number."""
    return (positions if wraps_at is None else positions % wraps_at) * sequences + numbers


def block_table(visible: Tensor | None, numbers: Tensor, width: int, wraps_at: int | None) -> Tensor:
    """`visible` marks the positions that are not padding, if there is any. All those beyond it are visible."""
    if visible is None:
        positions = torch.arange(width, dtype=torch.int32, device=numbers.device)
    else:
        hidden = torch.nn.functional.pad(~visible, (0, width - visible.shape[1]))
        positions = hidden.to(torch.uint8).argsort(dim=1, stable=True).int()
    return blocks_of(positions, numbers[:, None], len(numbers), wraps_at)
