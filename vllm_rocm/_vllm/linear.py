"""Unquantized linear layers, which all call one op of vLLM's."""

import functools
import warnings

import torch
from torch import Tensor
from vllm import _custom_ops, envs
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.layers import utils as layers
from vllm.platforms import rocm

from vllm_rocm._ops.dense import LINEAR
from vllm_rocm._runtime.cards import card_of
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.policy import Policy

OP = "rocm_unquantized_gemm"
SIGNATURE = "(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor"

# A registration lasts as long as its library object.
library = torch.library.Library("vllm", "IMPL")


def prepare() -> None:
    if (found := hooks.signature_of(getattr(torch.ops.vllm, OP))) != SIGNATURE:
        raise hooks.HookChangedError(f"vllm::{OP} is {found}, not {SIGNATURE}")
    hooks.require_parameters(layers.rocm_unquantized_gemm_impl, "x weight bias")
    hooks.require_parameters(layers.use_aiter_triton_gemm, "n m k dtype")
    hooks.require_parameters(layers.wvsplitkrc_dispatch, "n k m cu_count")
    hooks.require_attributes(envs, "VLLM_BATCH_INVARIANT VLLM_ROCM_USE_SKINNY_GEMM")
    hooks.require_attributes(rocm, "on_gfx9 on_gfx1x on_gfx11 on_gfx950")
    hooks.require_attributes(rocm_aiter_ops, "is_tgemm_enabled")


def take_over(policy: Policy) -> str | None:
    if envs.VLLM_BATCH_INVARIANT or not envs.VLLM_ROCM_USE_SKINNY_GEMM:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(OP, functools.partial(gemm, policy.prefers_ours), "CUDA", allow_override=True)
    return "linear" if policy.prefers_ours else "linear (where vLLM has no right kernel of its own)"


def gemm(prefers_ours: bool, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if prefers_ours or not _vllm_has_kernel(x, weight, bias):
        return LINEAR(x, weight, bias, fallback=layers.rocm_unquantized_gemm_impl)
    return layers.rocm_unquantized_gemm_impl(x, weight, bias)


def _vllm_has_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether vLLM would give this call to a right kernel, its own or AITER's, rather than to the BLAS."""
    try:
        card = card_of(x)
    except UnsupportedError:
        return True
    if weight.dim() != 2 or not weight.numel():
        return True
    m, k = weight.shape
    n = x.numel() // k
    if layers.use_aiter_triton_gemm(n, m, k, x.dtype):
        return True
    is_dense = weight.is_contiguous()
    if (rocm.on_gfx9() or rocm.on_gfx1x()) and (bias is None or bias.is_contiguous()):
        if n <= 5 and (m == 1 or m > 8) and (is_dense or rocm.on_gfx11()):  # wvSplitK
            return True
        if n == 1 and m % 4 == 0 and k <= 8192 and bias is None and is_dense:  # LLMM1, which is wrong on wave32
            return card.arch.wave == 64
        may_swmmac = is_dense and x.dim() == 2 and 5 <= n <= 8 and k % 32 == 0
        if may_swmmac and hasattr(_custom_ops, "swmmac_gemm") and rocm.on_rdna4():  # Later releases have it.
            return True
        may_split_k = rocm.on_gfx950() and is_dense and x.dim() == 2 and n >= 10 and k > 512 and m % 16 == 0
        if may_split_k and layers.wvsplitkrc_dispatch(n, k, m, card.arch.compute_units)[1]:
            return True
    return bool(rocm_aiter_ops.is_tgemm_enabled())
