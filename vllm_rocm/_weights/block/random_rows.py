"""Random two-level weights whose values are about one, for samples and timings."""

import torch
from torch import Tensor

from vllm_rocm._runtime.dtypes import random
from vllm_rocm._weights.block import integers
from vllm_rocm._weights.block.rows import TwoLevelRows, as_bytes, normalized
from vllm_rocm._weights.block.types import CHUNK, TwoLevelType
from vllm_rocm._weights.row_major import WHOLE_ROW, random_integers

_USUAL_BLOCK = 256


def random_rows(type: TwoLevelType, m: int, k: int, group_size: int, dtype: torch.dtype, device: str) -> TwoLevelRows:
    def random_bytes(*shape: int, within: range) -> Tensor:
        return random_integers(m, *shape, dtype=torch.uint8, device=device, within=within)

    def random_floats(count: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return random(m, count, dtype=dtype, device=device) / (type.largest_code * type.unit)

    codes = random_bytes(k, within=range(1 << type.bits))
    if type.has_free_groups:
        groups = 1 if group_size == WHOLE_ROW else k // group_size
        zeros = random_bytes(groups, within=range(1 << type.bits))
        return integers.rows_of(codes, type.bits, random_floats(groups, dtype), zeros, None)
    shape = k // CHUNK, type.entry_bytes
    if type.entry == "TWO_E4M3":
        blocks = as_bytes(random_floats(1, torch.float32) / 16)
        return TwoLevelRows(type.id, codes, random_bytes(*shape, within=range(0x28, 0x40)), blocks)
    if not type.has_half_blocks:
        scales, blocks = normalized(random_floats(k // CHUNK * type.entry_bytes // 2).float(), least_shift=0)
        return TwoLevelRows(type.id, codes, as_bytes(scales.half()).view(m, *shape), blocks)
    count = 1 if k % _USUAL_BLOCK else k // _USUAL_BLOCK
    blocks = as_bytes(random_floats(count * type.block_bytes // 2) / 32).view(m, count, type.block_bytes)
    return TwoLevelRows(
        type.id, codes, random_bytes(*shape, within=range(64) if type.has_mins else range(96, 160)), blocks
    )
