"""A tensor of a GGUF file as the GGUF plugin hands it over: the number of its type, and then rows of blocks."""

from typing import NamedTuple

from torch import Tensor

from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES
from vllm_rocm._weights.block.shared_launch import as_nvfp4
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.packed import PackedWeight


class FileBlocks(NamedTuple):
    type: str
    data: Tensor  # uint8, with a row's bytes last.

    def packed(self, layer: str, *, is_beside_another_type: bool = False) -> PackedWeight:
        try:
            weight = BlockWeight.from_gguf(self.data.flatten(0, -2), self.type)
        except ValueError as error:
            raise ValueError(f"the GGUF file's {layer} is damaged: {error}") from None
        return (as_nvfp4(weight) if is_beside_another_type and self.type == "MXFP4" else weight)._packed()


def type_name(layer: str, number: Tensor) -> str:
    from gguf import GGMLQuantizationType  # The GGUF plugin brings this package.

    name = GGMLQuantizationType(int(number)).name
    if name not in GGUF_TYPES:
        raise UnsupportedError(f"the GGUF file's {layer} is {name}; vllm_rocm takes {', '.join(GGUF_TYPES)}")
    return name


def in_whole_blocks(share: range, block_columns: int) -> range:
    """Tensor parallelism may cut a row inside a block. Both ranks then hold that block."""
    return range(share.start - share.start % block_columns, share.stop + -share.stop % block_columns)


def columns_of(layer: str, blocks: FileBlocks, k: int, columns: range) -> Tensor:
    """`k` is the length that the model gives a row, and `columns` are whole blocks of it."""
    known = GGUF_TYPES[blocks.type]
    stored = blocks.data.unflatten(-1, (-1, known.block_bytes))
    if (found := stored.shape[-2] * known.block_columns) != k:
        raise ValueError(f"the GGUF file's {layer} has rows of {found}, and the model's config gives it {k}")
    return stored[..., columns.start // known.block_columns : columns.stop // known.block_columns, :].flatten(-2)
