"""All that a plan depends on in a weight. Decisions are cached by it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.layout import MAX_ALIGNMENT, alignment_of
from vllm_rocm._runtime import tuning
from vllm_rocm._weights.packed import DENSE_ID
from vllm_rocm._weights.spec import WeightSpec

_TRAITS = _plan.formats()


class WeightLayout(NamedTuple):
    format: int
    m: int
    k: int
    alignment: int
    group_size: int
    scale_dtype: torch.dtype

    @staticmethod
    def of(format: int, codes: Tensor, scales: Tensor | None) -> "WeightLayout":
        """Dense codes may have an axis of experts in front. The layout is then that of one expert."""
        groups, scale_dtype = (0, torch.float16) if scales is None else (scales.shape[1], scales.dtype)
        offset = codes.data_ptr() % MAX_ALIGNMENT
        return _layout(format, codes.dtype, codes.shape, codes.stride(), offset, groups, scale_dtype)

    @staticmethod
    def of_spec(spec: WeightSpec, m: int, k: int, dtype: torch.dtype) -> "WeightLayout":
        return WeightLayout.of(*spec.random(m, k, dtype, "meta")[:3])

    @property
    def traits(self) -> _plan.WeightFormat:
        return _TRAITS[self.format]

    def problem(self, op: str, dtype: torch.dtype, n: int) -> _plan.GemmProblem:
        return _plan.GemmProblem(op, dtype, n, self.m, self.k, self.alignment, self.group_size, self.scale_dtype)

    def why_unsupported(self, dtype: torch.dtype) -> str | None:
        """Why no kernel multiplies by such a quantized weight. These limits are the same on every arch."""
        return _plan.gemm_unsupported(_plan.archs()[0], self.problem(self.traits.product_op, dtype, 1))

    @property
    def format_key(self) -> str:
        return f"{self.traits.name} group={self.group_size}"

    def tuning_key(self, dtype: torch.dtype, n: int) -> str:
        key = tuning.call_key(dtype, n, self.m, self.k)
        return key if self.format == DENSE_ID else f"{key} {self.format_key}"


@functools.lru_cache(maxsize=4096)
def _layout(
    format: int,
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...],
    offset: int,
    groups: int,
    scale_dtype: torch.dtype,
) -> WeightLayout:
    m, columns = shape[-2:]
    alignment = alignment_of(offset, dtype.itemsize, shape, strides)
    if format == DENSE_ID:
        return WeightLayout(format, m, columns, alignment, 0, scale_dtype)
    traits = _TRAITS[format]
    k = 8 * dtype.itemsize * columns // traits.weight_bits
    return WeightLayout(format, m, k, alignment, traits.group_size_of(k, groups), scale_dtype)
