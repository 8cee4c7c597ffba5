"""A BlockWeight's tensors as a state dict holds them. Unlike the tiles, this form is the same in every release."""

import torch
from torch import Tensor

from vllm_rocm._weights.block import bit_stream, integers
from vllm_rocm._weights.block.rows import TwoLevelRows
from vllm_rocm._weights.block.types import CHUNK, LEAST_BLOCK, TYPES_BY_NAME, TwoLevelType
from vllm_rocm._weights.checks import require, require_one_device
from vllm_rocm._weights.mxfp4 import MXFP4
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.row_major import FORMATS, RowMajorWeight
from vllm_rocm._weights.tiling import slabs_of

FIELDS = ("type", "codes", "entries", "blocks", "order")

_BYTES = (torch.uint8,)


def tensors_of(weight: PackedWeight, device: str | None) -> tuple[Tensor, ...]:
    """The type's name stays on the host, where it can be read even if the weight has no values."""
    name = torch.tensor(list(FORMATS[weight.tiling.format].name.encode()), dtype=torch.uint8, device="cpu")
    weight = weight._replace(data=weight.data.to(device))
    spans = [slice(0, weight.m)] if weight.data.is_meta else slabs_of(weight.m, weight.tiling)
    slabs = [_stored(weight.rows(rows).row_major()) for rows in spans]
    order = torch.empty(0, dtype=torch.int32) if weight.order is None else weight.order
    return name, *map(torch.cat, zip(*slabs, strict=True)), order.to(weight.data.device, copy=True)


def _stored(weight: RowMajorWeight) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(weight, TwoLevelRows):
        return bit_stream.pack(weight.codes, weight.type.bits), weight.entries, weight.blocks
    return weight.codes, weight.scales[..., None], weight.scales.new_empty(len(weight.codes), 0, 0)


class StoredRows:
    """Checks the shapes of the stored tensors, and then gives any of their rows."""

    def __init__(self, name: Tensor, codes: Tensor, entries: Tensor, blocks: Tensor) -> None:
        text = bytes(require("type", name, _BYTES, (None,))[:32].tolist()).decode(errors="replace")
        if text != MXFP4.name and text not in TYPES_BY_NAME:
            raise ValueError(f"its type is {text!r}, which this release does not know; upgrade vllm_rocm")
        self.type = TYPES_BY_NAME.get(text)
        self.codes = require("codes", codes, _BYTES, (None, None))
        self.m = len(codes)
        self.entries = require("entries", entries, _BYTES, (self.m, None, self.type.entry_bytes if self.type else 1))
        self.blocks = require(
            "blocks", blocks, _BYTES, (self.m, None, self.type.block_bytes) if self.type else (self.m, 0, 0)
        )
        require_one_device("a weight", codes, entries, blocks)
        bits = self.type.bits if self.type else MXFP4.weight_bits
        self.k = 8 * codes.shape[1] // bits
        if codes.shape[1] % bits or not _divide_a_row(self.type, self.k, entries.shape[1], blocks.shape[1]):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (codes, entries, blocks))
            raise ValueError(f"codes, entries and blocks are {shapes}, which no weight of {text} has")

    def __call__(self, rows: slice) -> RowMajorWeight:
        if self.type is None:
            return RowMajorWeight(MXFP4.id, self.codes[rows], self.entries[rows, :, 0])
        codes = bit_stream.unpack(self.codes[rows], self.type.bits)
        return TwoLevelRows(self.type.id, codes, self.entries[rows], self.blocks[rows])


def _divide_a_row(type: TwoLevelType | None, k: int, groups: int, blocks: int) -> bool:
    if type and type.has_free_groups:
        integers.require_groups(k, groups)
    elif k != CHUNK * groups:
        return False
    size = k // max(blocks, 1)
    return blocks <= 1 or (groups % blocks == 0 and size >= LEAST_BLOCK and not size & size - 1)
