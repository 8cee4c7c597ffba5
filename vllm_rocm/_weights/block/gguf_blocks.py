"""GGUF's quantized types, and the format that holds each."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from vllm_rocm._weights.block import bit_stream
from vllm_rocm._weights.block import gguf_fields as fields
from vllm_rocm._weights.block import gguf_grids as grids
from vllm_rocm._weights.block.rows import TwoLevelRows
from vllm_rocm._weights.block.types import CHUNK, TYPES_BY_NAME
from vllm_rocm._weights.mxfp4 import MXFP4
from vllm_rocm._weights.row_major import RowMajorWeight
from vllm_rocm._weights.spec import WeightSpec


class GgufType(NamedTuple):
    format: str
    block_columns: int
    block_bytes: int
    take_apart: Callable[[Tensor], fields.Fields]

    @property
    def spec(self) -> WeightSpec:
        return WeightSpec(self.format, CHUNK)

    def rows_of(self, data: Tensor) -> RowMajorWeight:
        """`data` is uint8 `[m, bytes a row]`."""
        m = len(data)
        codes, entries, blocks = self.take_apart(data.unflatten(1, (-1, self.block_bytes)))
        if self.format == MXFP4.name:
            return RowMajorWeight(MXFP4.id, bit_stream.pack(codes.flatten(1), 4), entries)
        type = TYPES_BY_NAME[self.format]
        return TwoLevelRows(type.id, codes.flatten(1), entries.reshape(m, -1, type.entry_bytes), blocks)


GGUF_TYPES = {
    "Q4_0": GgufType("q4_0", 32, 18, fields.q4_0),
    "Q4_1": GgufType("q4_1", 32, 20, fields.q4_1),
    "Q5_0": GgufType("q5_0", 32, 22, fields.q5_0),
    "Q5_1": GgufType("q5_1", 32, 24, fields.q5_1),
    "Q8_0": GgufType("q8_0", 32, 34, fields.q8_0),
    "Q2_K": GgufType("q2_k", 256, 84, fields.q2_k),
    "Q3_K": GgufType("q3_k", 256, 110, fields.q3_k),
    "Q4_K": GgufType("q4_k", 256, 144, fields.q4_k),
    "Q5_K": GgufType("q5_k", 256, 176, fields.q5_k),
    "Q6_K": GgufType("q6_k", 256, 210, fields.q6_k),
    "IQ4_NL": GgufType("iq4_nl", 32, 18, fields.q4_0),
    "IQ4_XS": GgufType("iq4_xs", 256, 136, fields.iq4_xs),
    "MXFP4": GgufType("mxfp4", 32, 17, fields.mxfp4),
    "IQ3_S": GgufType("iq3_s", 256, 110, grids.iq3_s),
    "IQ3_XXS": GgufType("iq3_xxs", 256, 98, grids.iq3_xxs),
    "IQ2_S": GgufType("iq2", 256, 82, grids.iq2_s),
    "IQ2_XS": GgufType("iq2", 256, 74, grids.iq2_xs),
    "IQ2_XXS": GgufType("iq2", 256, 66, grids.iq2_xxs),
    "IQ1_M": GgufType("iq1", 256, 56, grids.iq1_m),
    "IQ1_S": GgufType("iq1", 256, 50, grids.iq1_s),
}


def gguf_type(name: object) -> GgufType:
    if not isinstance(name, str) or name not in GGUF_TYPES:
        raise ValueError(f"the type {name!r} is unsupported; expected one of {', '.join(GGUF_TYPES)}")
    return GGUF_TYPES[name]


def held_bytes(type: str, m: int, k: int) -> int:
    """What a weight of that type takes in memory."""
    return gguf_type(type).spec.nbytes(m, k)
