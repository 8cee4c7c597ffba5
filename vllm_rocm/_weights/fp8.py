"""The fp8 weight format, which docs/fp8_mxfp4.md describes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._weights import tiling
from vllm_rocm._weights.checks import FLOATS, require, require_finite_matrix, require_one_device
from vllm_rocm._weights.nibbles import slabs
from vllm_rocm._weights.one_level import OneLevelWeight
from vllm_rocm._weights.quantized import read_only
from vllm_rocm._weights.row_major import TRAITS, WHOLE_ROW, Format, RowMajorWeight, register
from vllm_rocm._weights.spec import WeightSpec

BLOCK = TRAITS["fp8"].block_size
CODE_DTYPE = torch.float8_e4m3fn


def blocks(size: int) -> int:
    """The last one may be short."""
    return -(-size // BLOCK)


def scale_shapes(m: int, k: int) -> dict[str, tuple[int, int]]:
    """By what shares a scale, under compressed-tensors' names. Where two shapes are equal, they mean the same."""
    return {"tensor": (1, 1), "channel": (m, 1), "block": (blocks(m), blocks(k)), "group": (m, blocks(k))}


def scalar_as_matrix(scales: Tensor) -> Tensor:
    return scales.reshape(1, 1) if scales.shape in ((), (1,)) else scales


def _decode(weight: RowMajorWeight) -> Tensor:
    return weight.codes.float() * _spread(weight.scales, weight.codes.shape)


def _random(m: int, k: int, group_size: int, dtype: torch.dtype, device: str) -> RowMajorWeight:
    shape = scale_shapes(m, k)["channel" if group_size == WHOLE_ROW else "block"]
    codes = random(m, k, dtype=CODE_DTYPE, device=device)
    return RowMajorWeight(FP8.id, codes, random(*shape, dtype=torch.float32, device=device))


FP8 = register(
    Format(
        "fp8",
        "fp8",
        CODE_DTYPE,
        _decode,
        _random,
        lambda weight: Fp8Weight(weight.codes, weight.scales),
        category="fp8_mxfp4",
        choices={"fp8": WHOLE_ROW, "fp8-block": BLOCK},
    )
)
FP8_BY_ROW = WeightSpec("fp8", WHOLE_ROW)  # Or with one scale for the tensor.
FP8_BY_BLOCK = WeightSpec("fp8", BLOCK)


@pickled_as("Fp8Weight")
class Fp8Weight(OneLevelWeight):
    """An [m, k] matrix of e4m3 codes, each of which is multiplied by the scale of its tensor, row or block.

    It is a module, so it moves with `.to()` and lives in its parent's `state_dict`. It dequantizes to float32.

    Args:
        codes: float8_e4m3fn `[m, k]`.
        scales: Floats: a scalar, `[m, 1]`, `[ceil(m / 128), ceil(k / 128)]` or `[m, ceil(k / 128)]`.

    Raises:
        ValueError: if a shape or a dtype does not fit, a code is NaN, or a scale is not finite.
    """

    _FORMAT = FP8
    _VERSION = 1
    _FIELDS = ("codes", "scales")
    _LARGEST_CODE = 448
    _replaced_dtype = torch.float32

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        codes = require("codes", codes, (CODE_DTYPE,), (None, None))
        if isinstance(scales, Tensor):
            scales = scalar_as_matrix(scales)
            _require_layout(scales, *codes.shape)
        scales = require("scales", scales, FLOATS, (None, None))
        require_one_device("an fp8 weight", codes, scales)
        if not codes.is_meta:
            if not scales.isfinite().all():
                raise ValueError("scales holds NaN or infinity")
            # The two NaNs are the largest bytes, signed and unsigned, so finding them takes no copy.
            if codes.view(torch.int8).amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF:
                raise ValueError("codes holds NaN")
        super().__init__(codes, scales.float())

    @classmethod
    def from_float(cls, weight: Tensor, block: bool = False) -> "Fp8Weight":
        """Quantizes a matrix, rounding to nearest. Each scale maps the largest of its values to 448.

        Args:
            weight: `[m, k]` finite floats.
            block: Gives a scale to each block of 128 x 128. Without it, each row has one.

        Raises:
            ValueError: if the shape or the dtype does not fit, or a value is not finite.
        """
        weight, _ = require_finite_matrix(weight)
        m, k = weight.shape
        codes = torch.empty(m, k, dtype=CODE_DTYPE, device=weight.device)
        scales = []
        for slab in slabs(m, k, multiple=BLOCK):
            values = weight[slab].float()
            largest = _block_maxima(values.abs()) if block else values.abs().amax(1, keepdim=True)
            scale = (largest / cls._LARGEST_CODE).clamp_(min=torch.finfo(torch.float32).tiny)
            codes[slab] = values / _spread(scale, values.shape)
            scales.append(scale)
        return cls(codes, torch.cat(scales))

    @property
    def codes(self) -> Tensor:
        """A read-only copy, as in its `state_dict`."""
        return read_only(self._part(tiling.codes_of))

    @property
    def dtype(self) -> torch.dtype:
        """That of the dense table of tokens that it replaced, and otherwise float32. `.to()` never changes it."""
        return self._replaced_dtype

    def dequantize(self) -> Tensor:
        """Returns the values as a dense `[m, k]` in float32."""
        return self._dense(torch.float32)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scales={tuple(self._row_major('meta').scales.shape)}"


def granularity_of(weight: RowMajorWeight) -> str:
    return next(name for name, shape in scale_shapes(*weight.codes.shape).items() if shape == weight.scales.shape)


def _require_layout(scales: Tensor, m: int, k: int) -> None:
    layouts = list(scale_shapes(m, k).values())
    if scales.shape not in layouts:
        expected = " or ".join(str(list(layout)) for layout in dict.fromkeys(layouts[1:]))
        raise ValueError(f"scales has shape {list(scales.shape)}; for {[m, k]} codes, expected a scalar or {expected}")


def _spread(scales: Tensor, shape: torch.Size) -> Tensor:
    """Repeats the scales of blocks, so that they broadcast to `shape`."""
    for dim, size in enumerate(shape):
        if scales.shape[dim] not in (1, size):
            scales = scales.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return scales


def _block_maxima(magnitudes: Tensor) -> Tensor:
    m, k = magnitudes.shape
    padded = F.pad(magnitudes, (0, -k % BLOCK, 0, -m % BLOCK))
    return padded.reshape(blocks(m), BLOCK, blocks(k), BLOCK).amax((1, 3))
