"""The int4 weight format, which docs/int4.md describes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._weights import int4_packing, nibbles
from vllm_rocm._weights.checks import FLOATS, INT32S, require, require_groups, require_one_device
from vllm_rocm._weights.quantized import QuantizedWeight


class Int4Tensors(NamedTuple):
    packed: Tensor  # int32 [m, k / 8]
    scales: Tensor  # [m, groups]
    zeros: Tensor | None  # int32 [m / 8, groups]; None means 8
    order: Tensor | None  # int32 [k]: the original column of each packed column

    @property
    def k(self) -> int:
        return 8 * self.packed.shape[1]

    @property
    def group_size(self) -> int:
        return self.k // self.scales.shape[1]

    def rows(self, slab: slice) -> "Int4Tensors":
        zeros = None if self.zeros is None else self.zeros[nibbles.words_of(slab)]
        return Int4Tensors(self.packed[slab], self.scales[slab], zeros, self.order)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Each value is exact in fp32 and then rounded once."""
        m = len(self.packed)
        dense = torch.empty(m, self.k, dtype=dtype, device=self.packed.device)
        for slab in nibbles.slabs(m, self.k):
            packed, scales, zeros, _ = self.rows(slab)
            steps = nibbles.unpack(packed, nibbles.EVEN_FIRST).unflatten(1, (-1, self.group_size)).float()
            steps = steps - (8 if zeros is None else nibbles.unpack_zeros(zeros, len(packed))[..., None])
            dense[slab] = (steps * scales[..., None]).flatten(1)
        return dense if self.order is None else dense[:, self.order.argsort()]


def validated(tensors: Int4Tensors) -> Int4Tensors:
    packed = require("packed", tensors.packed, INT32S, (None, None))
    m = len(packed)
    k = tensors.k
    scales = require("scales", tensors.scales, FLOATS, (m, None))
    require_groups(k, scales.shape[1])
    zeros = None if tensors.zeros is None else require("zeros", tensors.zeros, INT32S, (-(-m // 8), scales.shape[1]))
    order = None if tensors.order is None else require("order", tensors.order, INT32S, (k,))
    require_one_device("an int4 weight", packed, scales, zeros, order)
    if not packed.is_meta:
        if not scales.isfinite().all():
            raise ValueError("scales holds NaN or infinity")
        if order is not None and not torch.equal(order.sort().values, torch.arange(k).to(order)):
            raise ValueError(f"order is not a permutation of the {k} columns")
    zeros, order = (None if t is None else t.contiguous() for t in (zeros, order))
    return Int4Tensors(packed.contiguous(), scales.contiguous(), zeros, order)


class Int4Weight(QuantizedWeight):
    """An [m, k] matrix of 4-bit values with a scale, and optionally a zero point, for each group of a row.

    Make one with a `from_*` method. It is a module, so it moves with `.to()` and lives in its parent's `state_dict`.
    It dequantizes to the dtype of its scales.
    """

    _FORMAT = "int4"
    _VERSION = 1
    _FIELDS = Int4Tensors._fields
    _LARGEST_CODE = 15

    packed: Tensor
    zeros: Tensor  # These two are empty when absent, so that a key lost from a file can't pass for one never there.
    order: Tensor

    def __init__(self, _tensors: Int4Tensors) -> None:
        tensors = validated(_tensors)
        super().__init__(*(tensors.packed.new_empty(0) if t is None else t for t in tensors))

    @classmethod
    def from_float(
        cls, weight: Tensor, group_size: int = 128, symmetric: bool = False, *, least_error: bool = False
    ) -> "Int4Weight":
        """Quantizes a matrix, rounding to nearest.

        Args:
            weight: `[m, k]` finite floats, with k a multiple of 8.
            group_size: A power of two from 8 up that divides k. k itself, or -1, means a whole row.
            symmetric: Fixes every zero point at 8.
            least_error: Tries narrower ranges for each group, which clip its extremes, and keeps the one with the
                least squared error. Without it, a group's range spans all its values.

        Raises:
            ValueError: if the shape, the dtype or the group size does not fit, or a value is not finite.
        """
        return cls(Int4Tensors(*int4_packing.from_float(weight, group_size, symmetric, least_error)))

    @classmethod
    def from_gptq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None, v2: bool = False
    ) -> "Int4Weight":
        """Converts a 4-bit GPTQ layer, without loss.

        Args:
            qweight: int32 `[k / 8, m]`.
            qzeros: int32 `[groups, m / 8]`.
            scales: Floats, `[groups, m]`.
            g_idx: `[k]`, each column's group, for a layer with act-order.
            v2: Whether zero points are stored as they are. Version 1 stores one less.

        Raises:
            ValueError: if a shape or a dtype does not fit, the groups are ragged, or a scale is not finite.
        """
        return cls(Int4Tensors(*int4_packing.from_gptq(qweight, qzeros, scales, g_idx, v2)))

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> "Int4Weight":
        """Converts a 4-bit AWQ layer in the GEMM layout, without loss.

        Args:
            qweight: int32 `[k, m / 8]`.
            qzeros: int32 `[groups, m / 8]`.
            scales: Floats, `[groups, m]`.

        Raises:
            ValueError: as `from_gptq` does.
        """
        return cls(Int4Tensors(*int4_packing.from_awq(qweight, qzeros, scales)))

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        g_idx: Tensor | None = None,
    ) -> "Int4Weight":
        """Converts a 4-bit pack-quantized layer of compressed-tensors, without loss.

        Args:
            weight_packed: int32 `[m, k / 8]`.
            weight_scale: Floats, `[m, groups]`.
            weight_zero_point: int32 `[m / 8, groups]`, or None for a symmetric layer.
            g_idx: `[k]`, each column's group, for a layer with act-order.

        Raises:
            ValueError: as `from_gptq` does.
        """
        packed = int4_packing.from_compressed_tensors(weight_packed, weight_scale, weight_zero_point, g_idx)
        return cls(Int4Tensors(*packed))

    @property
    def group_size(self) -> int:
        """The columns that share a scale."""
        return self._tensors().group_size

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}, scales={self.dtype}"

    @classmethod
    def _from_stored(cls, *stored: Tensor) -> "Int4Weight":
        return cls(_without_empties(*stored))

    def _tensors(self) -> Int4Tensors:
        held: Any = self._buffers
        return _without_empties(held["packed"], held["scales"], held["zeros"], held["order"])

    def _with_rows(self, rows: Tensor) -> "Int4Weight":
        packed, scales, zeros, order = self._tensors()
        if zeros is not None:
            zeros = nibbles.pack_zeros(nibbles.unpack_zeros(zeros, len(packed))[rows])
        return Int4Weight(Int4Tensors(packed[rows], scales[rows], zeros, order))


def _without_empties(packed: Tensor, scales: Tensor, zeros: Tensor, order: Tensor) -> Int4Tensors:
    return Int4Tensors(packed, scales, zeros if zeros.numel() else None, order if order.numel() else None)
