"""A quantized weight on its way into a checkpoint: row by row, packed, and in the host's memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._transformers.checkpoint.methods.integers import pack_bits
from vllm_rocm._weights.block import integers, nvfp4
from vllm_rocm._weights.block.rows import TwoLevelRows
from vllm_rocm._weights.int4_packing import narrowest
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.row_major import RowMajorWeight


class IntegerRows(NamedTuple):
    """Of 2, 3 or 8 bits. The codes are words, and the zero points are bytes, or None for the midpoint."""

    bits: int
    k: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    @property
    def group_size(self) -> int:
        return self.k // self.scales.shape[1]

    def with_rows(self, rows: slice) -> "IntegerRows":
        zeros = None if self.zeros is None else self.zeros[rows]
        return self._replace(codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)


class Nvfp4Rows(NamedTuple):
    codes: Tensor
    scales: Tensor
    divisors: Tensor  # One for each row.

    def with_rows(self, rows: slice) -> "Nvfp4Rows":
        return Nvfp4Rows(self.codes[rows], self.scales[rows], self.divisors[rows])


SavedRows = RowMajorWeight | IntegerRows | Nvfp4Rows


def saved_rows(layer: str, weight: QuantizedWeight, dtype: torch.dtype) -> SavedRows:
    """Scales are in the model's `dtype` where that holds them, since transformers computes in theirs.

    Raises:
        ValueError: if no checkpoint holds the weight's type.
    """
    rows = weight._row_major("cpu")
    if not isinstance(rows, TwoLevelRows):
        return rows
    if rows.type == nvfp4.NVFP4:
        codes, scales, factors = nvfp4.parts_of(rows)
        return Nvfp4Rows(codes, scales, _divisors(factors))
    if not rows.type.has_free_groups:
        raise ValueError(f"can't save {layer}: compressed-tensors does not hold {rows.type.name}. Use torch.save")
    bits = rows.type.bits
    codes, scales, zeros = integers.parts_of(rows)
    scales = scales.to(dtype) if torch.equal(scales.to(dtype).float(), scales) else narrowest(scales)
    is_symmetric = bool((zeros == 2 ** (bits - 1)).all())
    return IntegerRows(bits, rows.k, pack_bits(codes, bits), scales, None if is_symmetric else zeros, rows.order)


def _divisors(factors: Tensor) -> Tensor:
    """Some of ModelOpt's factors are the reciprocal of no float32, and need float64 to come back bit for bit."""
    divisors = factors.reciprocal()
    return divisors if torch.equal(divisors.reciprocal(), factors) else factors.double().reciprocal()
