"""A linear layer's weight format as plain values, for the commands that need no weights."""

from typing import NamedTuple

import torch

from vllm_rocm._weights import fp8, mxfp4
from vllm_rocm._weights.int4 import Int4Tensors, Int4Weight
from vllm_rocm._weights.quantized import QuantizedWeight


class Storage(NamedTuple):
    """The fields are those of a LinearLayer. With neither, the weight is dense."""

    int4_group: int = 0  # In a checkpoint's settings, -1 means a whole row.
    float_format: str = ""

    @classmethod
    def of(cls, weight: object) -> "Storage":
        if isinstance(weight, Int4Weight):
            return cls(weight.group_size)
        if isinstance(weight, fp8.Fp8Weight):
            return FP8 if weight._granularity() in ("tensor", "channel") else FP8_BLOCK
        return MXFP4 if isinstance(weight, mxfp4.Mxfp4Weight) else DENSE

    def holds(self, k: int) -> bool:
        """Whether a row divides into whole groups."""
        return k % (mxfp4.GROUP if self == MXFP4 else self.int4_group or 1) == 0

    def weight_bytes(self) -> float:
        """For one weight, with its share of a group's scale and zero point. A row's scale is too small to count."""
        if self.int4_group:
            return 0.5 + 2.5 / self.int4_group
        return {DENSE: 2, FP8: 1, FP8_BLOCK: 1 + 4 / fp8.BLOCK**2, MXFP4: 0.5 + 1 / mxfp4.GROUP}[self]

    def blank(self, m: int, k: int) -> QuantizedWeight:
        """On the meta device."""

        def empty(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty(rows, columns, dtype=dtype, device="meta")

        if self.int4_group:
            groups = k // self.int4_group
            zeros = empty(-(-m // 8), groups, torch.int32)
            return Int4Weight(Int4Tensors(empty(m, k // 8, torch.int32), empty(m, groups, torch.bfloat16), zeros, None))
        if self == MXFP4:
            return mxfp4.Mxfp4Weight(empty(m, k // 2, torch.uint8), empty(m, k // mxfp4.GROUP, torch.uint8))
        rows, columns = fp8.scale_shapes(m, k)["block" if self == FP8_BLOCK else "channel"]
        return fp8.Fp8Weight(empty(m, k, fp8.CODE_DTYPE), empty(rows, columns, torch.float32))


DENSE = Storage()
FP8 = Storage(float_format="fp8")
FP8_BLOCK = Storage(float_format="fp8-block")
MXFP4 = Storage(float_format="mxfp4")
