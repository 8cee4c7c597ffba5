"""What the formats with one level of scales share: int4, fp8 and MXFP4."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from vllm_rocm._weights import tiling
from vllm_rocm._weights.checks import largest_magnitude, require
from vllm_rocm._weights.packed import pack
from vllm_rocm._weights.quantized import QuantizedWeight, read_only
from vllm_rocm._weights.row_major import Format, RowMajorWeight

Weight = TypeVar("Weight", bound="OneLevelWeight")


class OneLevelWeight(QuantizedWeight):
    """It stores the tensors of a RowMajorWeight, as far as its format has them."""

    _FORMAT: ClassVar[Format]
    _LARGEST_CODE: ClassVar[int]

    def __init__(self, *validated: Any) -> None:
        super().__init__()
        self._hold(RowMajorWeight(self._FORMAT.id, *validated))

    @property
    def scales(self) -> Tensor:
        """A read-only copy, as in its `state_dict`."""
        return read_only(self._with_shared_rows(self._part(tiling.scales_of)))

    @classmethod
    def _from_stored(cls: type[Weight], *stored: Tensor) -> Weight:
        return cls(*stored)

    def _hold(self, weight: RowMajorWeight) -> None:
        largest = 0.0 if weight.scales.is_meta else self._largest_magnitude(weight.scales)
        self._keep(pack(weight, largest > torch.finfo(torch.float16).max), len(weight.scales))

    def _hold_stored(self, *stored: Tensor) -> None:
        codes, *others = stored
        present: Any = (tensor if tensor is not None and tensor.numel() else None for tensor in others)
        self._hold(RowMajorWeight(self._FORMAT.id, codes.view(self._FORMAT.code_dtype), *present))

    def _part(self, read: Callable[..., Any]) -> Any:
        packed = self._packed()
        return read(packed.data, packed.tiling, packed.m, packed.k)

    def _with_shared_rows(self, scales: Tensor) -> Tensor:
        """Undoes the spreading of scales that were given for blocks of rows, or for all."""
        if self._form.scale_rows == len(scales):
            return scales
        return scales[:: self._FORMAT.block_size][: self._form.scale_rows].clone()

    def _row_major(self, device: torch.device | str | None = None) -> RowMajorWeight:
        weight = super()._row_major(device)
        return weight._replace(scales=self._with_shared_rows(weight.scales))

    def _stored(self, device: str | None) -> tuple[Tensor, ...]:
        """An absent tensor is empty, so that a key lost from a file can't pass for one that was never there."""
        _, codes, *others = self._row_major(device)
        return codes, *(codes.new_empty(0) if tensor is None else tensor for tensor in others)

    def _require_own_shape(self, loaded: QuantizedWeight) -> None:
        own = self._row_major("meta").codes
        require(self._FIELDS[0], loaded._row_major("meta").codes, (own.dtype,), tuple(own.shape))

    def _largest_magnitude(self, scales: Tensor) -> float:
        return largest_magnitude(scales) * self._LARGEST_CODE
