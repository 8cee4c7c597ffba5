"""Which dense op serves a shape on an arch."""

import operator

import torch

from vllm_rocm import _plan
from vllm_rocm._cards import ARCHS, find_arch, plain_name
from vllm_rocm._eligibility import HALVES, dtype_name
from vllm_rocm._tracing import TORCH, Route

# Beyond this the product is no longer bound by reading W, and the BLAS's tiles, staged through LDS, win.
MAX_TOKENS = 32


def select_kernel(arch: str, n: int, m: int, k: int, dtype: torch.dtype, bias: bool = False) -> Route:
    """The op that `linear` calls for n tokens and an [m, k] weight on `arch`, and why. Needs no GPU."""
    n, m, k = map(operator.index, (n, m, k))
    if min(n, m, k) < 0:
        raise ValueError(f"n, m and k can't be negative; got {n}, {m} and {k}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    if (name := plain_name(arch)) not in ARCHS and name.startswith("gfx") and name[3:5].isdigit():
        return Route(TORCH, f"vllm_rocm has no kernels for {name}")
    return route(find_arch(arch), n, m, k, dtype, bool(bias))


def route(arch: _plan.Arch, n: int, m: int, k: int, dtype: torch.dtype, bias: bool) -> Route:
    if dtype not in HALVES:
        return Route(TORCH, f"the kernels take float16 and bfloat16, not {dtype_name(dtype)}")
    if 0 in (n, m, k):
        return Route(TORCH, "an operand is empty")
    if k % 8:
        return Route(TORCH, f"k = {k} is not a multiple of 8")
    if n > MAX_TOKENS:
        return Route(TORCH, f"n = {n} is above {MAX_TOKENS}, where the BLAS wins")
    chosen = _gfx10(arch, n, m, k, dtype, bias) if arch.family == "rdna2" else _other(arch, n, m, k, bias)
    refusal = _plan.dense_refusal(chosen.op, arch, dtype_name(dtype), n, m, k)
    return Route(TORCH, refusal) if refusal else chosen


def _gfx10(arch: _plan.Arch, n: int, m: int, k: int, dtype: torch.dtype, bias: bool) -> Route:
    if dtype == torch.bfloat16:
        return Route("skinny_gemm", "bfloat16 on gfx10, which has no bf16 dot instruction")
    if n <= 8:
        return Route("gemv_f16_rdna2", "float16 on gfx10 with n <= 8")
    if bias or _plan.dense_refusal("rdna_gemm_smallm", arch, "float16", n, m, k):
        return Route("gemv_f16_rdna2", "float16 on gfx10, with a bias or a shape that rdna_gemm_smallm refuses")
    return Route("rdna_gemm_smallm", "float16 on gfx10 with n from 9 to 32")


def _other(arch: _plan.Arch, n: int, m: int, k: int, bias: bool) -> Route:
    if n == 1 and m in (4, 8) and k <= 8192 and not bias:
        return Route("LLMM1", "one token and 4 or 8 rows")
    if n <= 5:
        return Route("wvSplitK", "n <= 5")
    if arch.has_matrix:
        return Route("wvSplitKrc", "n from 6 to 32, with a matrix unit")
    return Route("skinny_gemm", "n from 6 to 32, without a matrix unit")
