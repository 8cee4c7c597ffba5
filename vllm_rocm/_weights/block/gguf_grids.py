"""The same as gguf_fields.py for IQ1, IQ2 and IQ3, whose codes name a point of a grid for four or eight weights.

A kernel would have to read the grid from memory. So each weight gets a code of its own, which loses nothing.
"""

import functools

import torch
from torch import Tensor

from vllm_rocm._weights.block.bit_stream import unpack
from vllm_rocm._weights.block.gguf_fields import BIAS, Fields
from vllm_rocm._weights.block.rows import from_bytes


@functools.cache
def _grid(name: str, device: torch.device) -> Tensor:
    """Each point's values, as their ranks among all the grid's values."""
    from gguf import quants  # Only these types need the package.

    owner = getattr(quants, name)
    owner.init_grid()
    points = torch.tensor(owner.grid, device="cpu").view(owner.grid_shape)
    return points.unique(return_inverse=True)[1].to(device, torch.uint8)


def _points(name: str, low: Tensor, high: Tensor | None = None) -> Tensor:
    index = low.int() if high is None else low | high.int() << 8
    return _grid(name, low.device)[index].flatten(2)


def _fields(data: Tensor, dtype: torch.dtype, bits: int, count: int) -> Tensor:
    """The first so many fields of each word, as `[..., words, count]`. A last field may be short."""
    words = from_bytes(data, dtype).long() & (1 << 8 * dtype.itemsize) - 1
    return torch.stack([words >> bits * index & (1 << bits) - 1 for index in range(count)], -1).to(torch.uint8)


def _even_signs(sevens: Tensor) -> Tensor:
    """The eighth sign makes the count of negative weights even."""
    signs = unpack(sevens.flatten(2), 1).unflatten(2, (-1, 8))
    signs[..., 7] = signs.sum(-1, dtype=torch.uint8) & 1
    return signs.flatten(2)


def _odd(scales: Tensor) -> Tensor:
    return 2 * scales + (1 + BIAS)


def iq2_xxs(data: Tensor) -> Fields:
    indices, words = data[..., 2:].unflatten(2, (8, 8)).split(4, -1)
    signs, scales = _fields(words.flatten(2), torch.int32, 7, 5).split(4, -1)
    codes = _points("IQ2_XXS", indices) | _even_signs(signs) << 2
    return codes, _odd(scales).repeat_interleave(2, -1), data[..., :2]


def iq2_xs(data: Tensor) -> Fields:
    block, words, scales = data.split([2, 64, 8], -1)
    low, high = words.unflatten(2, (-1, 2)).unbind(-1)
    return _points("IQ2_XS", low, high & 1) | _even_signs(high >> 1) << 2, _odd(unpack(scales, 4)), block


def iq2_s(data: Tensor) -> Fields:
    block, low, signs, high, scales = data.split([2, 32, 32, 8, 8], -1)
    return _points("IQ2_S", low, unpack(high, 2)) | unpack(signs, 1) << 2, _odd(unpack(scales, 4)), block


def iq3_xxs(data: Tensor) -> Fields:
    block, indices, words = data.split([2, 64, 32], -1)
    signs, scales = _fields(words, torch.int32, 7, 5).split(4, -1)
    return _points("IQ3_XXS", indices) | _even_signs(signs) << 3, _odd(scales), block


def iq3_s(data: Tensor) -> Fields:
    block, low, high, signs, scales = data.split([2, 64, 8, 32, 4], -1)
    return _points("IQ3_S", low, unpack(high, 1)) | unpack(signs, 1) << 3, _odd(unpack(scales, 4)), block


def iq1_s(data: Tensor) -> Fields:
    """An eighth is added to each value of the grid, or else taken from it. Bit 2 of a code says which."""
    block, low, words = data.split([2, 32, 16], -1)
    high, scales, is_lower = _fields(words, torch.int16, 3, 6).split([4, 1, 1], -1)
    codes = _points("IQ1_S", low, high.flatten(2)).unflatten(2, (8, -1)) | is_lower << 2
    return codes, _odd(scales).repeat_interleave(2, -1), block


def iq1_m(data: Tensor) -> Fields:
    """As in `iq1_s`. The block's scale lies in the top nibbles of the four words of scales."""
    low, pairs, words = data.split([32, 16, 8], -1)
    high = unpack(pairs, 4)
    codes = _points("IQ1_M", low, high & 7).unflatten(2, (32, -1)) | high[..., None] >> 3 << 2
    nibbles = words[..., 1::2] >> 4
    return codes, _odd(_fields(words, torch.int16, 3, 4)), nibbles[..., 0::2] | nibbles[..., 1::2] << 4
