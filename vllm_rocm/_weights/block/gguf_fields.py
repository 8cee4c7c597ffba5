"""Takes apart the blocks of GGUF's types, into the codes, entries and blocks of two-level rows.

Each function takes uint8 `[rows, blocks, bytes]`. Its results are uint8 too, and list their values by column.
"""

import torch
from torch import Tensor

from vllm_rocm._weights.block.bit_stream import unpack
from vllm_rocm._weights.block.rows import as_bytes, from_bytes, normalized

Fields = tuple[Tensor, Tensor, Tensor]

BIAS = 128  # Of a signed scale in an entry.


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes gives the lowest field of them all, and then the next."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _under_halves(codes: Tensor, halves: Tensor) -> Fields:
    """These types have one level of fp16 scales, so a whole row becomes their block."""
    scales, block = normalized(from_bytes(halves, torch.float16).flatten(1).float(), least_shift=0)
    return codes, as_bytes(scales.half()), block


def _five_bits(data: Tensor) -> Tensor:
    return _planes(data[..., 4:], 4, 16) | unpack(data[..., :4], 1) << 4


def _scales_and_mins(data: Tensor) -> Tensor:
    """Twelve bytes hold eight of each, in six bits. The last four have their high bits above the first four."""
    scales, mins, rest = data.split(4, -1)
    all_scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    all_mins = torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], -1)
    return torch.stack([all_scales, all_mins], -1)


def _signed_six_bits(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4) + (BIAS - 32)


def q4_0(data: Tensor) -> Fields:
    return _under_halves(_planes(data[..., 2:], 4, 16), data[..., :2])


def q4_1(data: Tensor) -> Fields:
    return _under_halves(_planes(data[..., 4:], 4, 16), data[..., :4])


def q5_0(data: Tensor) -> Fields:
    return _under_halves(_five_bits(data[..., 2:]), data[..., :2])


def q5_1(data: Tensor) -> Fields:
    return _under_halves(_five_bits(data[..., 4:]), data[..., :4])


def q8_0(data: Tensor) -> Fields:
    return _under_halves(data[..., 2:] ^ BIAS, data[..., :2])


def q2_k(data: Tensor) -> Fields:
    scales, codes, block = data.split([16, 64, 4], -1)
    return _planes(codes, 2, 32), scales, block


def q3_k(data: Tensor) -> Fields:
    high, low, low_scales, high_scales, block = data.split([32, 64, 8, 4, 2], -1)
    scales = _signed_six_bits(_planes(low_scales, 4, 8), _planes(high_scales, 2, 4))
    return _planes(low, 2, 32) | _planes(high, 1, 32) << 2, scales, block


def q4_k(data: Tensor) -> Fields:
    block, scales, codes = data.split([4, 12, 128], -1)
    return _planes(codes, 4, 32), _scales_and_mins(scales), block


def q5_k(data: Tensor) -> Fields:
    block, scales, high, low = data.split([4, 12, 32, 128], -1)
    return _planes(low, 4, 32) | _planes(high, 1, 32) << 4, _scales_and_mins(scales), block


def q6_k(data: Tensor) -> Fields:
    low, high, scales, block = data.split([128, 64, 16, 2], -1)
    return _planes(low, 4, 64) | _planes(high, 2, 32) << 4, scales ^ BIAS, block


def iq4_xs(data: Tensor) -> Fields:
    block, high_scales, low_scales, codes = data.split([2, 2, 4, 128], -1)
    return _planes(codes, 4, 16), _signed_six_bits(unpack(low_scales, 4), unpack(high_scales, 2)), block


def mxfp4(data: Tensor) -> Fields:
    """It has one level, so its third result is empty."""
    return _planes(data[..., 1:], 4, 16), data[..., 0], data[..., :0]
