"""Eight 4-bit values to an int32 word, and back."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Which of a word's eight elements each nibble holds, lowest first.
IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
EVEN_FIRST = (0, 2, 4, 6, 1, 3, 5, 7)

SLAB_ELEMENTS = 1 << 22


def unpack(words: Tensor, order: Sequence[int]) -> Tensor:
    """int32 [..., w] to uint8 [..., 8w]."""
    nibbles = [(words >> 4 * order.index(element) & 15).to(torch.uint8) for element in range(8)]
    return torch.stack(nibbles, -1).flatten(-2)


def pack(values: Tensor, order: Sequence[int]) -> Tensor:
    """Integers from 0 to 15, [..., 8w], to int32 [..., w]."""
    eights = values.unflatten(-1, (-1, 8))
    words = torch.zeros(eights.shape[:-1], dtype=torch.int32, device=values.device)
    for nibble, element in enumerate(order):
        words |= eights[..., element].to(torch.int32) << 4 * nibble
    return words


def pack_zeros(zeros: Tensor) -> Tensor:
    """[m, groups] to [m / 8, groups], rounded up."""
    return pack(torch.nn.functional.pad(zeros.T, (0, -len(zeros) % 8)), IN_ORDER).T.contiguous()


def unpack_zeros(words: Tensor, m: int) -> Tensor:
    return unpack(words.T, IN_ORDER).T[:m]


def slab_rows(k: int, elements: int, multiple: int = 8) -> int:
    """`multiple` rows stay together. In int4, eight share a word of zero points."""
    return max(multiple, elements // k // multiple * multiple)


def slabs(m: int, k: int, elements: int = SLAB_ELEMENTS, multiple: int = 8) -> Iterator[slice]:
    """Ranges of rows, by which a conversion avoids holding a whole unpacked matrix."""
    rows = slab_rows(k, elements, multiple)
    return (slice(start, min(start + rows, m)) for start in range(0, m, rows))


def reorder_in_place(words: Tensor) -> Tensor:
    """From the checkpoints' order of nibbles to ours, for int32 [m, k / 8]."""
    for rows in slabs(len(words), 8 * words.shape[1], 4 * SLAB_ELEMENTS):
        words[rows] = pack(unpack(words[rows], IN_ORDER), EVEN_FIRST)
    return words


def words_of(rows: slice) -> slice:
    """The words of zero points that cover a slab."""
    return slice(rows.start // 8, -(-rows.stop // 8))
