"""Looks up rows of a quantized weight, as an embedding does."""

import torch
from torch import Tensor

from vllm_rocm._weights import nibbles
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.tiling import TILE_ROWS


def gather_rows(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """`[*ids.shape, k]`, with each value rounded once. It never waits for the device."""
    flat = ids.flatten()
    rows = torch.empty(len(flat), weight.k, dtype=dtype, device=weight.data.device)
    # The last tile has rows of padding. An id among them gets a tile that does not exist, which torch refuses.
    tiles = torch.where(flat < weight.m, flat // TILE_ROWS, len(weight.data))
    for slab in nibbles.slabs(len(flat), TILE_ROWS * weight.k):
        count = slab.stop - slab.start
        chosen = weight._replace(data=weight.data.index_select(0, tiles[slab]), m=TILE_ROWS * count)
        places = TILE_ROWS * torch.arange(count, device=flat.device) + flat[slab] % TILE_ROWS
        rows[slab] = chosen.dequantize(dtype)[places]
    return rows.view(*ids.shape, weight.k)
