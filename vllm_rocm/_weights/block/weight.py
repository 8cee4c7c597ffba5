"""The weight that holds GGUF's types, NVFP4, and integers of 2, 3 and 8 bits."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_rocm._pickles import pickled_as
from vllm_rocm._weights import mxfp4
from vllm_rocm._weights.block import integers, nvfp4, stored
from vllm_rocm._weights.block.gguf_blocks import gguf_type
from vllm_rocm._weights.block.random_rows import random_rows
from vllm_rocm._weights.block.rows import TwoLevelRows, decode
from vllm_rocm._weights.block.types import CHUNK, TYPES
from vllm_rocm._weights.checks import INT32S, require, require_column_order, require_one_device
from vllm_rocm._weights.nibbles import SLAB_ELEMENTS, slabs
from vllm_rocm._weights.packed import PackedWeight, joined_tiles, pack
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.row_major import Format, RowMajorWeight, register
from vllm_rocm._weights.tiling import TILE_ROWS


@pickled_as("BlockWeight")
class BlockWeight(QuantizedWeight):
    """An [m, k] matrix of codes, with a scale for each small group of a row and another for each block of groups.

    Make one with a `from_*` method. It is a module, so it moves with `.to()` and lives in its parent's `state_dict`.
    It dequantizes to float32.
    """

    _VERSION = 1
    _FIELDS = stored.FIELDS
    _replaced_dtype = torch.float32

    def __init__(self, _packed: PackedWeight) -> None:
        super().__init__()
        self._keep(_packed)

    @classmethod
    def from_gguf(cls, blocks: Tensor, type: str, column_order: Tensor | None = None) -> "BlockWeight":
        """Converts a tensor of a GGUF file on its device, without loss.

        Args:
            blocks: uint8 `[m, bytes a row]`, as the file holds them.
            type: Its name, such as "Q4_K".
            column_order: Integers, `[k]`: the column of the matrix that each of the file's columns becomes.

        Raises:
            ValueError: if the type is unsupported, the shape does not fit it, or a scale is not finite.
        """
        known = gguf_type(type)
        blocks = require("blocks", blocks, (torch.uint8,), (None, None))
        if blocks.shape[1] % known.block_bytes:
            raise ValueError(f"a row has {blocks.shape[1]} bytes; {type} needs a multiple of {known.block_bytes}")
        k = blocks.shape[1] // known.block_bytes * known.block_columns
        if column_order is None:
            return cls(_in_slabs(len(blocks), k, lambda rows: known.rows_of(blocks[rows])))
        order = require("column_order", column_order, (*INT32S, torch.int64), (k,)).to(blocks.device)
        require_column_order(order, k)
        columns = order.argsort()
        if _can_move(known.rows_of(blocks[:1]), columns):
            return cls(
                _in_slabs(len(blocks), k, lambda rows: _two_level(known.rows_of(blocks[rows])).with_columns(columns))
            )
        return cls(_in_slabs(len(blocks), k, lambda rows: known.rows_of(blocks[rows]), order.int()))

    @classmethod
    def from_integers(
        cls, codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None = None, order: Tensor | None = None
    ) -> "BlockWeight":
        """Holds `(codes - zeros) * scales`, without loss.

        Args:
            codes: uint8 `[m, k]`, one in each byte, with k a multiple of 8.
            bits: 2, 3 or 8.
            scales: Floats, `[m, groups]`. A group is the whole row, or a power of two from 32 up. Under groups of 32
                or 64, a scale has at most float16's precision.
            zeros: uint8 `[m, groups]`. None stands for the middle of the codes' range.
            order: int32 `[k]`, the original column of each column of the codes, for a layer with act-order.

        Raises:
            ValueError: if a shape, a dtype or a value does not fit, or the groups are ragged.
        """
        return cls._from_rows(integers.rows_of(codes, bits, scales, zeros, order))

    @classmethod
    def from_nvfp4(cls, codes: Tensor, scales: Tensor, factor: Tensor | float) -> "BlockWeight":
        """Holds `codes * scales * factor`, without loss.

        Args:
            codes: uint8 `[m, k / 2]` of e2m1, with the even column in the low nibble. k is a multiple of 32.
            scales: float8_e4m3fn `[m, k / 16]`.
            factor: One float, or one for each row.

        Raises:
            ValueError: if a shape or a dtype does not fit, or a scale is not finite.
        """
        return cls._from_rows(nvfp4.rows_of(codes, scales, factor))

    @property
    def type_name(self) -> str:
        """That of the type that it holds, such as "q4_k", "int8" or "nvfp4"."""
        return self._format().name

    @property
    def dtype(self) -> torch.dtype:
        """That of the dense weight that it replaced in a model, and otherwise float32. `.to()` never changes it."""
        return self._replaced_dtype

    def dequantize(self) -> Tensor:
        """Returns the values as a dense `[m, k]` in float32, with the columns in their original order."""
        return self._dense(torch.float32)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, type={self.type_name}"

    @classmethod
    def _from_rows(cls, weight: RowMajorWeight) -> "BlockWeight":
        rows = _two_level(weight)
        if rows.order is not None:
            require_column_order(require("order", rows.order, INT32S, (rows.k,)), rows.k)
        return cls(_in_slabs(len(rows.codes), rows.k, rows.with_rows, rows.order))

    @classmethod
    def _from_stored(cls, *tensors: Tensor) -> "BlockWeight":
        return cls(_from_tensors(*tensors))

    def _hold_stored(self, *tensors: Tensor) -> None:
        self._keep(_from_tensors(*tensors))

    def _stored(self, device: str | None) -> tuple[Tensor, ...]:
        return stored.tensors_of(self._packed(), device)

    def _require_own_shape(self, loaded: QuantizedWeight) -> None:
        if loaded.shape != self.shape:
            raise ValueError(f"it is {list(loaded.shape)}; expected {list(self.shape)}")


def stacked(weights: Sequence[BlockWeight]) -> BlockWeight:
    """The rows of each in turn. They have one type, one k, one size of group and no act-order."""
    parts = [weight._packed() for weight in weights]
    first = parts[0]
    kinds = {(part.tiling.format, part.tiling.group_size, part.k) for part in parts}
    if len(kinds) > 1 or any(part.order is not None for part in parts):
        raise ValueError("weights that differ in type, group size or k, or that have act-order, can't be stacked")
    if (packed := joined_tiles(parts)) is not None:
        return BlockWeight(packed)
    all_rows = [part.row_major() for part in parts]
    codes = torch.cat([rows.codes for rows in all_rows])
    if not isinstance(all_rows[0], TwoLevelRows):
        return BlockWeight(
            _checked(all_rows[0]._replace(codes=codes, scales=torch.cat([rows.scales for rows in all_rows])))
        )
    count = max(_two_level(rows).blocks.shape[1] for rows in all_rows)
    blocks = [each.blocks.repeat_interleave(count // each.blocks.shape[1], 1) for each in map(_two_level, all_rows)]
    entries = torch.cat([rows.scales for rows in all_rows])
    return BlockWeight._from_rows(TwoLevelRows(first.tiling.format, codes, entries, torch.cat(blocks)))


def _two_level(weight: RowMajorWeight) -> TwoLevelRows:
    assert isinstance(weight, TwoLevelRows)
    return weight


def _can_move(weight: RowMajorWeight, columns: Tensor) -> bool:
    """Whether the codes can take this order, so that no call has to put X in theirs."""
    if not isinstance(weight, TwoLevelRows) or columns.is_meta:
        return False
    runs = columns.view(-1, weight.column_run)
    return bool((runs[:, 0] % weight.column_run == 0).all() and (runs.diff() == 1).all())


def _from_tensors(name: Tensor, codes: Tensor, entries: Tensor, blocks: Tensor, order: Tensor) -> PackedWeight:
    rows = stored.StoredRows(name, codes, entries, blocks)
    if not order.numel():
        return _in_slabs(rows.m, rows.k, rows)
    require_one_device("a weight", codes, order)
    require_column_order(require("order", order, INT32S, (rows.k,)), rows.k)
    return _in_slabs(rows.m, rows.k, rows, order)


def _checked(weight: RowMajorWeight) -> PackedWeight:
    if weight.codes.is_meta:
        return pack(weight)
    if isinstance(weight, TwoLevelRows):
        largest = float(weight.largest_magnitude())
    else:
        largest = mxfp4.largest_magnitude(weight.scales)
    if not largest < torch.inf:
        raise ValueError("a scale is NaN or infinite")
    return pack(weight, largest > torch.finfo(torch.float16).max)


def _in_slabs(m: int, k: int, rows_of: Callable[[slice], RowMajorWeight], order: Tensor | None = None) -> PackedWeight:
    """A byte for each code of a whole weight could be several times its size."""
    whole = None
    for rows in slabs(m, k, 8 * SLAB_ELEMENTS, TILE_ROWS):
        part = _checked(rows_of(rows))
        if whole is None:
            tiles = part.data if part.m == m else part.data.new_empty(-(-m // TILE_ROWS), part.data.shape[1])
            whole = PackedWeight(part.packing, tiles, m, k, order)
            if part.m == m or tiles.is_meta:
                return whole._replace(exceeds_fp16=part.exceeds_fp16)
        whole.rows(rows).data.copy_(part.data)
        whole = whole._replace(exceeds_fp16=whole.exceeds_fp16 or part.exceeds_fp16)
    assert whole is not None
    return whole


for _type in TYPES.values():
    register(
        Format(
            _type.name,
            _type.name,
            torch.uint8,
            decode,
            functools.partial(random_rows, _type),
            BlockWeight._from_rows,
            category="block_formats",
            choices={_type.name: 128 if _type.has_free_groups else CHUNK},
        )
    )
