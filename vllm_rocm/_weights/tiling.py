"""Moves a weight's bytes between its rows and its tiles, which `gemm/formats/layout.h` describes."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._runtime import torch_internals
from vllm_rocm._weights import nibbles
from vllm_rocm._weights.row_major import FORMATS, RowMajorWeight

TILE_ROWS = _plan.TILE_ROWS

_RUN_VECTORS = _plan.RUN_BYTES // 16
# From (tile, row, step, load, chunk, run, vector, word) to (tile, step, load, run, row, vector, chunk, word).
_CODES_ORDER = (0, 2, 3, 5, 1, 6, 4, 7)
# From (tile, half, row, groups apart, groups together) to (tile, groups apart, row, groups together, half).
_GROUPS_ORDER = (0, 3, 2, 4, 1)


class Tiling(NamedTuple):
    """What a packing means for rows of some k. Offsets and `bytes` are those of a row tile, and sizes are padded."""

    format: int
    group_size: int
    scale_dtype: torch.dtype
    has_zeros: bool
    rows_share_scales: bool
    columns: int
    groups: int
    groups_together: int
    scales_offset: int
    zeros_offset: int
    bytes: int
    block_size: int  # Zero unless the format has two levels. Its entries are then the scales, and its blocks the zeros.


def tiling_of(packing: int, k: int) -> Tiling:
    return Tiling(*_described(packing, k))


@torch_internals.constant_result  # torch.compile then runs it, where it could not trace it.
def _described(packing: int, k: int) -> tuple[Any, ...]:
    return _describe(packing, k)


@functools.lru_cache(maxsize=4096)
def _describe(packing: int, k: int) -> tuple[Any, ...]:
    format, group_size, dtype, *rest = _plan.describe_packing(packing, k)
    return format, group_size, getattr(torch, dtype), *rest


def packing_of(weight: RowMajorWeight) -> int:
    traits = FORMATS[weight.format].traits
    shares_scales = len(weight.scales) < len(weight.codes)
    return _plan.packing(
        traits, weight.group_size, weight.k, weight.scales.dtype, weight.zeros is not None, shares_scales
    )


def to_tiles(weight: RowMajorWeight) -> Tensor:
    """uint8, with a row for each row tile. It works slab by slab, so nothing else of the weight's size is made."""
    tiling = tiling_of(packing_of(weight), weight.k)
    m = len(weight.codes)
    tiles = torch.zeros(-(-m // TILE_ROWS), tiling.bytes, dtype=torch.uint8, device=weight.codes.device)
    for rows in () if tiles.is_meta else slabs_of(m, tiling):
        own = tiles[rows.start // TILE_ROWS : -(-rows.stop // TILE_ROWS)]
        height = TILE_ROWS * len(own)
        codes = _padded(_own(weight.codes[rows]).view(torch.uint8), height, tiling.scales_offset // TILE_ROWS)
        _codes_in(own, tiling).copy_(codes.view(torch.int32).view(_codes_shape(len(own), tiling)))
        numbers = torch.arange(rows.start, rows.stop, device=tiles.device)
        if tiling.rows_share_scales:
            scales = weight.row_scales(numbers[::TILE_ROWS])
            _scales_plane(own, tiling)[:, : scales.shape[1]] = scales
        else:
            scales = _padded(weight.scales[rows], height, tiling.groups)
            _scales_plane(own, tiling).copy_(_in_tile_order(scales, tiling))
        if weight.zeros is not None:
            words = weight.zeros[nibbles.words_of(rows)]
            zeros = _in_tile_order(_padded(nibbles.unpack_zeros(words, height), height, tiling.groups), tiling)
            _zeros_plane(own, tiling).copy_(zeros[:, 0::2] | zeros[:, 1::2] << 4)
    return tiles


def codes_of(tiles: Tensor, tiling: Tiling, m: int, k: int) -> Tensor:
    format = FORMATS[tiling.format]
    words = _codes_in(tiles, tiling).reshape(TILE_ROWS * len(tiles), -1)
    return _own(words.view(torch.uint8)[:m, : k * format.weight_bits // 8]).view(format.code_dtype)


def scales_of(tiles: Tensor, tiling: Tiling, m: int, k: int) -> Tensor:
    """Every row has its own."""
    plane = _scales_plane(tiles, tiling)
    scales = plane.repeat_interleave(TILE_ROWS, 0) if tiling.rows_share_scales else _in_row_order(plane, tiling)
    return _own(scales[:m, : -(-k // tiling.group_size)])


def zeros_of(tiles: Tensor, tiling: Tiling, m: int, k: int) -> Tensor | None:
    if not tiling.has_zeros:
        return None
    pairs = _zeros_plane(tiles, tiling)
    zeros = _in_row_order(torch.stack([pairs & 15, pairs >> 4], -1).flatten(1), tiling)
    return nibbles.pack_zeros(zeros[: m + -m % 8, : k // tiling.group_size])


def slabs_of(m: int, tiling: Tiling) -> Iterator[slice]:
    return nibbles.slabs(m, tiling.columns, 8 * nibbles.SLAB_ELEMENTS, TILE_ROWS)


def _own(part: Tensor) -> Tensor:
    """A copy with no padding, which shares no memory with the tiles."""
    return part.clone(memory_format=torch.contiguous_format)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()


def _codes_shape(tiles: int, tiling: Tiling) -> tuple[int, ...]:
    """That of whole tiles of rows, as words. A load of 16 bytes holds one vector of each of some chunks."""
    words = FORMATS[tiling.format].weight_bits // 4
    return tiles, TILE_ROWS, tiling.columns // 128, words, 4 // words, 4 // _RUN_VECTORS, _RUN_VECTORS, words


def _codes_in(tiles: Tensor, tiling: Tiling) -> Tensor:
    """A view with that shape."""
    shape = _codes_shape(len(tiles), tiling)
    words = tiles.view(torch.int32)[:, : tiling.scales_offset // 4]
    return words.view([shape[axis] for axis in _CODES_ORDER]).permute(_inverse(_CODES_ORDER))


def _scales_plane(tiles: Tensor, tiling: Tiling) -> Tensor:
    size = tiling.scale_dtype.itemsize
    return tiles.view(tiling.scale_dtype)[:, tiling.scales_offset // size : tiling.zeros_offset // size]


def _zeros_plane(tiles: Tensor, tiling: Tiling) -> Tensor:
    return tiles[:, tiling.zeros_offset : tiling.zeros_offset + tiling.groups * TILE_ROWS // 2]


def _groups_shape(tiling: Tiling) -> tuple[int, ...]:
    return -1, 2, TILE_ROWS // 2, tiling.groups // tiling.groups_together, tiling.groups_together


def _in_tile_order(by_row: Tensor, tiling: Tiling) -> Tensor:
    return by_row.view(_groups_shape(tiling)).permute(_GROUPS_ORDER).flatten(1)


def _in_row_order(by_tile: Tensor, tiling: Tiling) -> Tensor:
    shape = _groups_shape(tiling)
    stored = by_tile.reshape([shape[axis] for axis in _GROUPS_ORDER])
    return stored.permute(_inverse(_GROUPS_ORDER)).reshape(-1, tiling.groups)


def _inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
