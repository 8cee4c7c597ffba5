"""The tensors that make up a quantized layer in a checkpoint, and how they become a weight."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._weights import fp8
from vllm_rocm._weights.checks import FLOATS, require
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.mxfp4 import Mxfp4Weight
from vllm_rocm._weights.quantized import QuantizedWeight

# A layer's tensors, by the last step of their names.
Parts = dict[str, Tensor]

_FP8_SCALES = ("weight_scale", "weight_scale_inv")  # Both multiply the codes.


class Layout(ABC):
    code_dtype: ClassVar[torch.dtype]
    required: tuple[str, ...]  # The first holds the codes.
    optional: tuple[str, ...]

    def claims(self, blanks: Parts) -> bool:
        """Whether a layer with these tensors may be in this layout."""
        return self.required[0] in blanks

    def parts_in(self, stem: str, blanks: Parts) -> Parts:
        """Those of a stored layer's tensors that belong to the layout."""
        if missing := [part for part in self.required if part not in blanks]:
            raise ValueError(f"the tensor {stem}.{missing[0]} is missing")
        return {part: blanks[part] for part in (*self.required, *self.optional) if part in blanks}

    def stacked(self, part: str, tensors: Sequence[Tensor], m: int, k: int) -> Tensor:
        """That part of one layer which has the rows of several, each of m x k."""
        return torch.cat(list(tensors))

    @abstractmethod
    def shape_of(self, blanks: Parts) -> tuple[int, int]:
        """The m and k of a layer that no model describes."""

    @abstractmethod
    def check(self, name: str, m: int, k: int, blanks: Parts) -> None:
        """Refuses what the shapes and dtypes show to be wrong, before any tensor is read."""

    @abstractmethod
    def convert(self, m: int, k: int, /, **tensors: Tensor) -> QuantizedWeight: ...


@dataclass
class Int4Layout(Layout):
    """Words of eight integers, in the order of one of the writers.

    Attributes:
        repack: Takes the tensors by name.
        group_sizes: Every size that the settings name.
        notes: Settings that may be why a layer has another bit width.
        scales_transposed: Whether the scales are `[groups, m]`, and the other tensors likewise have m last.
    """

    code_dtype = torch.int32

    repack: Callable[..., Int4Weight]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    group_sizes: frozenset[int] = frozenset()
    notes: str = ""
    scales_transposed: bool = False

    def shape_of(self, blanks: Parts) -> tuple[int, int]:
        scales = next(blanks[part] for part in self.required if "scale" in part)
        m = scales.shape[-1 if self.scales_transposed else 0]
        return m, 8 * blanks[self.required[0]].numel() // m

    def stacked(self, part: str, tensors: Sequence[Tensor], m: int, k: int) -> Tensor:
        if m % 8:
            raise ValueError(f"they have {m} rows each, which is unsupported; expected a multiple of 8")
        return torch.cat(list(tensors), -1 if self.scales_transposed else 0)

    def check(self, name: str, m: int, k: int, blanks: Parts) -> None:
        words = blanks[self.required[0]]
        bits = 8 * words.nbytes / max(m * k, 1)
        if bits in (2, 3, 5, 6, 8) and (m in words.shape or k in words.shape):
            notes = f"; {self.notes}" if self.notes else ""
            raise ValueError(f"{name} has another bit width than 4: {bits:.0f} bits are unsupported{notes}")

    def convert(self, m: int, k: int, /, **tensors: Tensor) -> Int4Weight:
        weight = self.repack(**self._in_equal_groups(k, tensors))
        if weight.shape != (m, k):
            raise ValueError(
                f"it holds {list(weight.shape)} values of 4 bits, and config.json gives it {[m, k]}; it has another "
                "bit width, or is of another model"
            )
        return weight

    def _in_equal_groups(self, k: int, tensors: Parts) -> Parts:
        """Where a row's last group is short, this cuts every group into equal ones that share its scale."""
        axis = 0 if self.scales_transposed else -1
        scales = next(tensor for part, tensor in tensors.items() if "scale" in part)
        groups = scales.shape[axis] if scales.dim() == 2 else 1
        sizes = [size for size in sorted(self.group_sizes) if size > 0 and -(-k // size) == groups]
        if groups == 1 or not sizes or any(k % size == 0 for size in sizes):
            return tensors
        if len(sizes) > 1:
            raise ValueError(
                f"its {groups} groups over k = {k} may be of {sizes[0]} or {sizes[1]}, which is unsupported"
            )
        (size,) = sizes
        smaller = math.gcd(k, size)
        equal = dict(tensors)
        for part, tensor in tensors.items():
            columns = torch.arange(k, device=tensor.device)
            if part.endswith("g_idx") and tensor.shape == (k,) and tensor.min() >= 0:
                ordered, order = tensor.sort(stable=True)
                if not torch.equal(ordered.long(), columns // size):
                    raise ValueError(f"{part} does not give each group but the last {size} columns")
                equal[part] = order.argsort() // smaller
            elif ("scale" in part or "zero" in part) and tensor.dim() == 2 and tensor.shape[axis] == groups:
                equal[part] = tensor.index_select(axis, columns[::smaller] // size)
        return equal


@dataclass
class Fp8Layout(Layout):
    """A byte a weight, under the name that a dense weight has.

    Attributes:
        granularities: The keys of `fp8.scale_shapes` that the settings allow.
        has_exponent_scales: Whether a scale may be stored as one byte of exponent.
    """

    code_dtype = fp8.CODE_DTYPE
    required = ("weight",)
    optional = (*_FP8_SCALES, "weight_zero_point")

    granularities: Collection[str]
    has_exponent_scales: bool = False

    def claims(self, blanks: Parts) -> bool:
        """A dense layer has a `weight` too."""
        return "weight" in blanks and (blanks["weight"].itemsize == 1 or any(part in blanks for part in _FP8_SCALES))

    def shape_of(self, blanks: Parts) -> tuple[int, int]:
        m, k = blanks["weight"].shape
        return m, k

    def stacked(self, part: str, tensors: Sequence[Tensor], m: int, k: int) -> Tensor:
        """Each row gets its own scales, unless every layer is whole blocks."""
        joined = torch.stack([_as_matrix(tensor) for tensor in tensors])
        _, rows, columns = joined.shape
        if rows != m and (rows * fp8.BLOCK, columns) != (m, fp8.blocks(k)):
            blocks = torch.arange(m, device=joined.device) // fp8.BLOCK
            joined = joined.view(torch.uint8)[:, blocks.clamp(max=rows - 1)].view(joined.dtype)
        return joined.flatten(0, 1)

    def check(self, name: str, m: int, k: int, blanks: Parts) -> None:
        require(f"{name}.weight", blanks["weight"], (self.code_dtype,), (m, k))
        present = [part for part in _FP8_SCALES if part in blanks]
        if not present:
            raise ValueError(f"the tensor {name}.weight_scale or weight_scale_inv is missing")
        if len(present) > 1:
            raise ValueError(f"{name} has both weight_scale and weight_scale_inv; expected one of them")
        scales = blanks[present[0]]
        dtypes = (*FLOATS, torch.float8_e8m0fnu, torch.uint8) if self.has_exponent_scales else FLOATS
        shapes = {each: shape for each, shape in fp8.scale_shapes(m, k).items() if each in self.granularities}
        if scales.dtype not in dtypes:
            require(f"{name}.{present[0]}", scales, dtypes, ())
        if _as_matrix(scales).shape not in shapes.values():
            expected = " or ".join(f"{list(shape)}, a scale for each {each}" for each, shape in shapes.items())
            raise ValueError(
                f"{name}.{present[0]} is {dtype_name(scales.dtype)} {list(scales.shape)}, and config.json gives it "
                f"floats of shape {expected}"
            )

    def convert(self, m: int, k: int, /, **tensors: Tensor) -> fp8.Fp8Weight:
        # Older writers stored these for symmetric weights too.
        if "weight_zero_point" in tensors and tensors["weight_zero_point"].float().any():
            raise ValueError("its weight_zero_point is not zero, which is unsupported for fp8")
        scales = next(tensors[part] for part in _FP8_SCALES if part in tensors)
        if scales.itemsize == 1:
            scales = scales.view(torch.float8_e8m0fnu).float()
        return fp8.Fp8Weight(tensors["weight"], _as_matrix(scales))


def _as_matrix(scales: Tensor) -> Tensor:
    """A row's scales may be a vector. ModelOpt keeps an axis of one for the inside of a block, after each axis."""
    if scales.dim() == 4:
        return scales.squeeze((1, 3))
    return scales.reshape(-1, 1) if scales.dim() < 2 else scales


class Mxfp4Layout(Layout):
    """Two codes a byte, and a byte of exponent for each group."""

    code_dtype = torch.uint8
    optional = ("weight_shape",)

    def __init__(self, codes: str = "weight_packed") -> None:
        self.required = codes, "weight_scale"

    def claims(self, blanks: Parts) -> bool:
        """A dense layer may have a tensor of the codes' name."""
        return super().claims(blanks) and blanks[self.required[0]].itemsize == 1

    def shape_of(self, blanks: Parts) -> tuple[int, int]:
        m, pairs = blanks[self.required[0]].shape
        return m, 2 * pairs

    def check(self, name: str, m: int, k: int, blanks: Parts) -> None:
        try:
            shape = self._weight(blanks).shape
        except ValueError as error:
            raise ValueError(f"{name}'s {' and '.join(self.required)} are not MXFP4: {error}") from None
        if shape != (m, k):
            raise ValueError(f"{name} holds {list(shape)} values, and config.json gives it {[m, k]}")

    def convert(self, m: int, k: int, /, **tensors: Tensor) -> Mxfp4Weight:
        weight = self._weight(tensors)
        require_stated_shape(tensors.get("weight_shape"), weight)
        return weight

    def _weight(self, tensors: Parts) -> Mxfp4Weight:
        codes, scales = (tensors[part] for part in self.required)
        return Mxfp4Weight(codes, scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales)


def require_stated_shape(weight_shape: Tensor | None, weight: QuantizedWeight) -> None:
    if weight_shape is not None and weight_shape.tolist() != list(weight.shape):
        raise ValueError(f"weight_shape is {weight_shape.tolist()}, and weight_packed holds {list(weight.shape)}")
