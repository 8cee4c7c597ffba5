"""Integer codes of 2, 3 or 8 bits, with a scale and a zero point for each group, as two-level rows."""

import torch
from torch import Tensor

from vllm_rocm._weights.block.rows import TwoLevelRows, as_bytes, normalized
from vllm_rocm._weights.block.types import CHUNK, LEAST_BLOCK, TYPES_BY_NAME
from vllm_rocm._weights.checks import FLOATS, require, require_one_device

WIDTHS = (2, 3, 8)

_BELOW_FP16 = (1 << 13) - 1  # The bits of an fp32's significand that fp16 lacks.


def rows_of(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, order: Tensor | None) -> TwoLevelRows:
    if bits not in WIDTHS:
        raise ValueError(f"bits is {bits!r}; expected 2, 3 or 8. Int4Weight holds 4")
    codes = require("codes", codes, (torch.uint8,), (None, None))
    scales = require("scales", scales, FLOATS, (len(codes), None))
    if zeros is None:
        zeros = torch.full_like(scales, 1 << bits - 1, dtype=torch.uint8)
    zeros = require("zeros", zeros, (torch.uint8,), tuple(scales.shape))
    require_one_device("a weight", codes, scales, zeros, order)
    require_groups(codes.shape[1], scales.shape[1])
    for name, values in (("codes", codes), ("zeros", zeros)):
        if not codes.is_meta and (largest := int(values.amax())) >> bits:
            raise ValueError(f"{name} holds {largest}, which does not fit {bits} bits")
    own_scales, blocks = _two_levels(scales, codes.shape[1] // scales.shape[1])
    entries = as_bytes(own_scales.view(torch.int32) & -256 | zeros)
    return TwoLevelRows(TYPES_BY_NAME[f"int{bits}"].id, codes, entries, blocks, order)


def parts_of(weight: TwoLevelRows) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scales in fp32, and the zero points."""
    return weight.codes, weight.affine()[0], weight.entries[..., 0].contiguous()


def require_groups(k: int, groups: int) -> None:
    size = k // groups
    if k % 8 or k % groups or (groups > 1 and (size < CHUNK or size & size - 1)):
        raise ValueError(
            f"{groups} groups over k = {k} are ragged, or of a size that has no kernel; k must be a multiple of 8, and "
            f"the group size k, or a power of two from {CHUNK} up that divides k"
        )


def _two_levels(scales: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """The kernels apply a group's scale in fp16 and a block's in fp32, so a finer scale must be a block's."""
    wide = scales.float().contiguous()
    is_fine = scales.dtype == torch.float32 and not wide.is_meta and bool((wide.view(torch.int32) & _BELOW_FP16).any())
    if scales.shape[1] == 1 or (is_fine and group_size >= LEAST_BLOCK):
        return torch.ones_like(wide), as_bytes(wide)
    if is_fine:
        raise ValueError(
            f"scales has more precision than float16, which needs groups of {LEAST_BLOCK} or more, and these are of "
            f"{group_size}; round the scales to float16 or bfloat16"
        )
    return normalized(wide, least_shift=-113)
