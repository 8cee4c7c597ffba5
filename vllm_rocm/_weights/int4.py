"""The int4 weight format, which docs/int4.md describes."""

from typing import Any

import torch
from torch import Tensor

from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._weights import int4_packing, nibbles, tiling
from vllm_rocm._weights.checks import FLOATS, INT32S, require, require_column_order, require_groups, require_one_device
from vllm_rocm._weights.one_level import OneLevelWeight
from vllm_rocm._weights.quantized import read_only
from vllm_rocm._weights.row_major import WHOLE_ROW, Format, RowMajorWeight, random_integers, register


def _decode(weight: RowMajorWeight) -> Tensor:
    steps = nibbles.unpack(weight.codes, nibbles.EVEN_FIRST).unflatten(1, (weight.scales.shape[1], -1)).float()
    zeros = 8 if weight.zeros is None else nibbles.unpack_zeros(weight.zeros, len(steps))[..., None]
    return ((steps - zeros) * weight.scales[..., None]).flatten(1)


def _random(m: int, k: int, group_size: int, dtype: torch.dtype, device: str) -> RowMajorWeight:
    groups = 1 if group_size == WHOLE_ROW else k // group_size
    codes = random_integers(m, k // 8, dtype=torch.int32, device=device)
    scales = random(m, groups, dtype=dtype, device=device) / 8
    return RowMajorWeight(INT4.id, codes, scales, random_integers(-(-m // 8), groups, dtype=torch.int32, device=device))


INT4 = register(
    Format("int4", "int4", torch.int32, _decode, _random, lambda weight: Int4Weight(*weight[1:]), category="int4")
)


@pickled_as("Int4Weight")
class Int4Weight(OneLevelWeight):
    """An [m, k] matrix of 4-bit values with a scale, and optionally a zero point, for each group of a row.

    Make one with a `from_*` method. It is a module, so it moves with `.to()` and lives in its parent's `state_dict`.
    It dequantizes to the dtype of its scales.
    """

    _FORMAT = INT4
    _VERSION = 1
    _FIELDS = ("packed", "scales", "zeros", "order")
    _LARGEST_CODE = 15

    def __init__(self, *_tensors: Any) -> None:
        super().__init__(*_validated(*_tensors))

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
        return cls(*int4_packing.from_float(weight, group_size, symmetric, least_error))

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
        return cls(*int4_packing.from_gptq(qweight, qzeros, scales, g_idx, v2))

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
        return cls(*int4_packing.from_awq(qweight, qzeros, scales))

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
        return cls(*packed)

    @property
    def group_size(self) -> int:
        """The columns that share a scale."""
        return self._packed().tiling.group_size

    @property
    def packed(self) -> Tensor:
        """A read-only copy, as in its `state_dict`."""
        return read_only(self._part(tiling.codes_of))

    @property
    def zeros(self) -> Tensor:
        """A read-only copy, as in its `state_dict`."""
        return self._or_empty(self._part(tiling.zeros_of))

    @property
    def order(self) -> Tensor:
        """Read-only, as in its `state_dict`."""
        return self._or_empty(self._packed().order)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}, scales={self.dtype}"

    @classmethod
    def _from_stored(cls, *stored: Tensor) -> "Int4Weight":
        packed, scales, zeros, order = stored
        return cls(packed, scales, _unless_empty(zeros), _unless_empty(order))

    def _or_empty(self, tensor: Tensor | None) -> Tensor:
        return read_only(torch.empty(0, dtype=torch.int32, device=self.device) if tensor is None else tensor)


# torch.serialization.safe_globals matches a class by this name, so it must be the one that old pickles hold.
Int4Weight.__module__ = "vllm_rocm._int4.weight"


def _unless_empty(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.numel() else None


def _validated(
    packed: Tensor, scales: Tensor, zeros: Tensor | None = None, order: Tensor | None = None
) -> int4_packing.Fields:
    packed = require("packed", packed, INT32S, (None, None))
    m = len(packed)
    k = 8 * packed.shape[1]
    scales = require("scales", scales, FLOATS, (m, None))
    require_groups(k, scales.shape[1])
    zeros = None if zeros is None else require("zeros", zeros, INT32S, (-(-m // 8), scales.shape[1]))
    order = None if order is None else require("order", order, INT32S, (k,))
    require_one_device("an int4 weight", packed, scales, zeros, order)
    if not packed.is_meta and not scales.isfinite().all():
        raise ValueError("scales holds NaN or infinity")
    if order is not None:
        require_column_order(order, k)
    return packed, scales, zeros, order
