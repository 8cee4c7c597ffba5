"""The quantized formats as the ops see them: codes, scales and zero points, whose dtypes say which format they are."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.layers import random
from vllm_rocm._ops.layout import MAX_ALIGNMENT, alignment_of
from vllm_rocm._runtime import tuning
from vllm_rocm._weights import fp8, mxfp4
from vllm_rocm._weights.fp8 import Fp8Tensors
from vllm_rocm._weights.int4 import Int4Tensors
from vllm_rocm._weights.mxfp4 import Mxfp4Tensors

_OPS = {
    "dense": {"fused": "fused_linear"},
    "int4": {"product": "int4_gemm", "dequantize": "int4_dequantize", "fused": "fused_int4_linear"},
    "fp8": {"product": "fp8_weight_gemm", "dequantize": "fp8_dequantize", "fused": "fused_fp8_linear"},
    "mxfp4": {"product": "mxfp4_gemm", "dequantize": "mxfp4_dequantize", "fused": "fused_mxfp4_linear"},
}


def tensors_of(w: Tensor, scales: Tensor, zeros: Tensor | None) -> Int4Tensors | Fp8Tensors | Mxfp4Tensors:
    if w.dtype == fp8.CODE_DTYPE:
        return Fp8Tensors(w, scales)
    return Mxfp4Tensors(w, scales) if scales.dtype == torch.uint8 else Int4Tensors(w, scales, zeros, None)


def rows_of(w: Tensor, scales: Tensor, zeros: Tensor | None, slab: slice) -> tuple[Tensor, Tensor, Tensor | None]:
    rows = tensors_of(w, scales, zeros).rows(slab)
    return (rows.packed, rows.scales, rows.zeros) if isinstance(rows, Int4Tensors) else (rows.codes, rows.scales, None)


class WeightLayout(NamedTuple):
    """All that a plan depends on in a weight."""

    format: str
    m: int
    k: int
    alignment: int
    group_size: int
    scale_dtype: torch.dtype

    @staticmethod
    def of(w: Tensor, scales: Tensor) -> "WeightLayout":
        return _layout(w.dtype, w.shape, w.stride(), w.data_ptr() % MAX_ALIGNMENT, scales.shape[1], scales.dtype)

    def op(self, kind: str) -> str:
        return _OPS[self.format][kind]

    def problem(self, kind: str, dtype: torch.dtype, n: int) -> _plan.GemmProblem:
        return _plan.GemmProblem(
            self.op(kind), dtype, n, self.m, self.k, self.alignment, self.group_size, self.scale_dtype
        )

    def tuning_key(self, dtype: torch.dtype, n: int) -> str:
        return f"{tuning.call_key(dtype, n, self.m, self.k)} {self.format} group={self.group_size}"


@functools.lru_cache(maxsize=4096)
def _layout(
    dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], offset: int, groups: int, scale_dtype: torch.dtype
) -> WeightLayout:
    m, columns = shape
    alignment = alignment_of(offset, dtype.itemsize, shape, strides)
    if dtype == fp8.CODE_DTYPE:
        return WeightLayout("fp8", m, columns, alignment, columns if groups == 1 else fp8.BLOCK, scale_dtype)
    k = 2 * columns * dtype.itemsize
    return WeightLayout("mxfp4" if scale_dtype == torch.uint8 else "int4", m, k, alignment, k // groups, scale_dtype)


def random_weight(
    name: str | int, m: int, k: int, dtype: torch.dtype, device: str = "cpu"
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Values of about one. `name` is one of FLOAT_FORMATS, or the group size of int4, whose scales have `dtype`."""

    def integers(rows: int, columns: int, kind: torch.dtype, low: int, high: int) -> Tensor:
        return torch.empty(rows, columns, dtype=kind, device=device).random_(low, high)

    if isinstance(name, int):
        words = functools.partial(integers, kind=torch.int32, low=-(2**31), high=2**31)
        return words(m, k // 8), random(m, k // name, dtype=dtype, device=device) / 8, words(-(-m // 8), k // name)
    if name == "mxfp4":
        return integers(m, k // 2, torch.uint8, 0, 256), integers(m, k // mxfp4.GROUP, torch.uint8, 124, 128), None
    shape = (m, 1) if name == "fp8" else (fp8.blocks(m), fp8.blocks(k))
    return random(m, k, dtype=fp8.CODE_DTYPE, device=device), random(*shape, dtype=torch.float32, device=device), None
