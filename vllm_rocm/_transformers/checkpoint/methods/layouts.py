"""The tensors that make up a quantized layer in a checkpoint, and how they become a weight."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._transformers.layers.tables import unscaled_fp8
from vllm_rocm._weights import fp8
from vllm_rocm._weights.block import nvfp4
from vllm_rocm._weights.block.types import CHUNK
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.checks import FLOATS, require
from vllm_rocm._weights.mxfp4 import Mxfp4Weight
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.spec import WeightSpec

# A layer's tensors, by the last step of their names.
Parts = dict[str, Tensor]

NVFP4_SPEC = WeightSpec("nvfp4", CHUNK)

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


class _UnscaledFp8Layout(Fp8Layout):
    """How we save a table of tokens. To other readers it is a dense weight in a narrow dtype."""

    def claims(self, blanks: Parts) -> bool:
        return blanks.keys() == {"weight"} and blanks["weight"].dtype == self.code_dtype

    def check(self, name: str, m: int, k: int, blanks: Parts) -> None:
        require(f"{name}.weight", blanks["weight"], (self.code_dtype,), (m, k))

    def convert(self, m: int, k: int, /, **tensors: Tensor) -> fp8.Fp8Weight:
        return unscaled_fp8(tensors["weight"])


UNSCALED_FP8 = _UnscaledFp8Layout(())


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


class Nvfp4Layout(Layout):
    """Two codes a byte, an fp8 scale for each group, and one more scale for the layer.

    compressed-tensors divides by that one, and ModelOpt multiplies.
    """

    code_dtype = torch.uint8
    optional = ("weight_shape",)

    def __init__(self, codes: str, layer_scale: str, *, divides: bool) -> None:
        self.required = codes, "weight_scale", layer_scale
        self._divides = divides

    def claims(self, blanks: Parts) -> bool:
        """MXFP4 has the same codes, and scales of another dtype."""
        has_fp8_scales = "weight_scale" in blanks and blanks["weight_scale"].dtype == fp8.CODE_DTYPE
        return super().claims(blanks) and (has_fp8_scales or self.required[2] in blanks)

    def shape_of(self, blanks: Parts) -> tuple[int, int]:
        m, pairs = blanks[self.required[0]].shape
        return m, 2 * pairs

    def stacked(self, part: str, tensors: Sequence[Tensor], m: int, k: int) -> Tensor:
        """Each row gets its layer's scale."""
        if part == self.required[2]:
            tensors = [tensor.reshape(1).expand(m) for tensor in tensors]
        return super().stacked(part, tensors, m, k)

    def check(self, name: str, m: int, k: int, blanks: Parts) -> None:
        codes, scales, layer_scale = self.required
        if k % CHUNK:
            raise ValueError(f"{name} is {k} wide, which is unsupported for NVFP4; expected a multiple of {CHUNK}")
        require(f"{name}.{codes}", blanks[codes], (self.code_dtype,), (m, k // 2))
        require(f"{name}.{scales}", blanks[scales], (fp8.CODE_DTYPE,), (m, k // nvfp4.GROUP))
        require(f"{name}.{layer_scale}", blanks[layer_scale].flatten(), (*FLOATS, torch.float64), (1,))

    def convert(self, m: int, k: int, /, **tensors: Tensor) -> BlockWeight:
        codes, scales, layer_scale = (tensors[part] for part in self.required)
        factor = (layer_scale.double().reciprocal() if self._divides else layer_scale).float().flatten()
        if not (factor.isfinite() & layer_scale.isfinite().flatten()).all():
            raise ValueError(f"{self.required[2]} holds {'zero, ' * self._divides}NaN or infinity")
        weight = BlockWeight.from_nvfp4(codes, scales, factor)
        require_stated_shape(tensors.get("weight_shape"), weight)
        return weight


def require_stated_shape(weight_shape: Tensor | None, weight: QuantizedWeight) -> None:
    if weight_shape is not None and weight_shape.tolist() != list(weight.shape):
        raise ValueError(f"weight_shape is {weight_shape.tolist()}, and weight_packed holds {list(weight.shape)}")
