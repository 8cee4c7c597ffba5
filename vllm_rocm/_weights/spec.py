"""A weight's format and group size without its tensors, for the code that works from a config."""

from typing import Any, NamedTuple

import torch

from vllm_rocm._runtime.dtypes import random
from vllm_rocm._weights import packed
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.row_major import FORMATS, TRAITS, WHOLE_ROW, Format, RowMajorWeight


class WeightSpec(NamedTuple):
    format: str
    group_size: int = WHOLE_ROW

    @classmethod
    def of(cls, weight: PackedWeight) -> "WeightSpec":
        if weight.is_dense:
            return DENSE
        tiling = weight.tiling
        format = FORMATS[tiling.format]
        if not format.block_size or tiling.group_size < weight.k:
            return cls(format.name, tiling.group_size)
        has_blocks = weight.k <= format.block_size and tiling.rows_share_scales
        return cls(format.name, format.block_size if has_blocks else WHOLE_ROW)

    @property
    def is_quantized(self) -> bool:
        return self != DENSE

    @property
    def choice(self) -> str | None:
        """Its name for `--weights`, if it has one."""
        return next((name for name, spec in choices().items() if spec == self), None)

    def __str__(self) -> str:
        if self.choice or not self.is_quantized:
            return self.choice or "dense"
        if self.format == "int4":
            return f"groups of {self.group_size}"
        return (
            f"{self.format} by row" if self.group_size == WHOLE_ROW else f"{self.format} in groups of {self.group_size}"
        )

    def holds(self, k: int) -> bool:
        """Whether a row divides into its groups. A format with blocks lets the last be short."""
        return self.group_size == WHOLE_ROW or TRAITS[self.format].block_size > 0 or k % self.group_size == 0

    def fitting(self, k: int) -> int:
        """The first width from k up that it holds."""
        return k if self.holds(k) else k + -k % self.group_size

    def nbytes(self, m: int, k: int) -> int:
        """As a model in 16 bits holds it."""
        return self.random(m, k, torch.bfloat16, "meta").data.nbytes

    def random(self, m: int, k: int, dtype: torch.dtype, device: str = "cpu") -> PackedWeight:
        """Its values are about one. `dtype` is that of the tokens."""
        if not self.is_quantized:
            return packed.dense(random(m, k, dtype=dtype, device=device))
        return packed.pack(self.random_rows(m, k, dtype, device))

    def random_rows(self, m: int, k: int, dtype: torch.dtype, device: str = "cpu") -> RowMajorWeight:
        return self._format().random(m, k, self.group_size, dtype, device)

    def on_meta(self, m: int, k: int) -> Any:
        """A QuantizedWeight that has no values."""
        return self._format().module(self.random_rows(m, k, torch.bfloat16, "meta"))

    def _format(self) -> Format:
        return FORMATS[TRAITS[self.format].id]


DENSE = WeightSpec("dense")


def int4_spec(group_size: int) -> WeightSpec:
    """A group size of 0 means that the layer stays dense."""
    return WeightSpec("int4", group_size) if group_size else DENSE


def choices() -> dict[str, WeightSpec]:
    """By the names that `--weights` takes."""
    formats = (FORMATS[id] for id in sorted(FORMATS))
    return {name: WeightSpec(format.name, size) for format in formats for name, size in format.choices.items()}


def sample_specs() -> list[WeightSpec]:
    """Every set of kernels, for the ops' samples. A free group size comes with a small and a usual one."""
    formats = (FORMATS[id] for id in sorted(FORMATS) if not FORMATS[id].traits.is_two_level)
    own = [WeightSpec(format.name, size) for format in formats for size in format.choices.values() or (32, 128)]
    return [*own, two_level_specs()[0]]


def two_level_specs() -> list[WeightSpec]:
    """The types that share one set of kernels."""
    return [spec for spec in choices().values() if TRAITS[spec.format].is_two_level]
