"""NVFP4 as two-level rows: e2m1 codes, an e4m3 scale for each 16 of them, and an fp32 factor for the row."""

import torch
from torch import Tensor

from vllm_rocm._weights.block import bit_stream
from vllm_rocm._weights.block.rows import TwoLevelRows, as_bytes, from_bytes
from vllm_rocm._weights.block.types import CHUNK, TYPES_BY_NAME
from vllm_rocm._weights.checks import FLOATS, require, require_one_device

GROUP = 16
NVFP4 = TYPES_BY_NAME["nvfp4"]


def rows_of(codes: Tensor, scales: Tensor, factor: Tensor | float) -> TwoLevelRows:
    codes = require("codes", codes, (torch.uint8,), (None, None))
    m = len(codes)
    k = 2 * codes.shape[1]
    if k % CHUNK:
        raise ValueError(f"k is {k}; NVFP4 needs a multiple of {CHUNK}")
    scales = require("scales", scales, (torch.float8_e4m3fn,), (m, k // GROUP))
    if not isinstance(factor, Tensor):
        factor = torch.full((), factor, dtype=torch.float32, device=codes.device)
    factors = factor.flatten()
    factors = require("factor", factors.expand(m) if len(factors) == 1 else factors, FLOATS, (m,))
    require_one_device("an NVFP4 weight", codes, scales, factors)
    entries = scales.view(torch.uint8).unflatten(1, (-1, NVFP4.entry_bytes))
    return TwoLevelRows(NVFP4.id, bit_stream.unpack(codes, 4), entries, as_bytes(factors.float()[:, None]))


def parts_of(weight: TwoLevelRows) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scales, and each row's factor."""
    scales = from_bytes(weight.entries, torch.float8_e4m3fn).flatten(1)
    return bit_stream.pack(weight.codes, 4), scales, from_bytes(weight.blocks, torch.float32).flatten()
