"""Unquantized linear layers, which all call one op of vLLM's."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import _custom_ops, envs
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.layers import utils as layers
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.platforms import rocm

from vllm_rocm._ops.dense import LINEAR
from vllm_rocm._runtime import tuning
from vllm_rocm._runtime.cards import card_of
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import hooks, report, self_check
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
    hooks.require_attributes(envs, "VLLM_ROCM_USE_SKINNY_GEMM")
    hooks.require_attributes(rocm, "on_gfx9 on_gfx1x on_gfx11 on_gfx950")
    hooks.require_attributes(rocm_aiter_ops, "is_tgemm_enabled")


def take_over(policy: Policy) -> None:
    if report.leaves("linear", None if envs.VLLM_ROCM_USE_SKINNY_GEMM else "VLLM_ROCM_USE_SKINNY_GEMM is 0"):
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(OP, functools.partial(gemm, policy), "CUDA", allow_override=True)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    method = getattr(layer, "quant_method", None)
    is_head = isinstance(layer, ParallelLMHead) and isinstance(method, UnquantizedEmbeddingMethod)
    if not envs.VLLM_ROCM_USE_SKINNY_GEMM or not (is_head or isinstance(method, UnquantizedLinearMethod)):
        return False
    weight: Any = layer.weight
    return weight.dim() == 2 and not self_check.why_not("linear", weight.dtype)


def gemm(policy: Policy, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _is_ours(policy, x, weight, bias):
        return LINEAR(x, weight, bias, fallback=layers.rocm_unquantized_gemm_impl)
    return layers.rocm_unquantized_gemm_impl(x, weight, bias)


def vllms_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Callable[..., Tensor] | None:
    return layers.rocm_unquantized_gemm_impl if _vllm_has_kernel(x, weight, bias) else None


def _is_ours(policy: Policy, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if weight.dim() != 2 or not weight.numel() or self_check.why_not("linear", x.dtype):
        return False
    if policy.prefers_ours or not _vllm_has_kernel(x, weight, bias):
        return True
    m, k = weight.shape
    return policy.won(tuning.call_key(x.dtype, x.numel() // k, m, k))


def _vllm_has_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether vLLM would give this call to a right kernel, its own or AITER's, rather than to the BLAS."""
    try:
        card = card_of(x)
    except UnsupportedError:
        return True
    m, k = weight.shape
    n = x.numel() // k
    if layers.use_aiter_triton_gemm(n, m, k, x.dtype):
        return True
    is_dense = weight.is_contiguous()
    if (rocm.on_gfx9() or rocm.on_gfx1x()) and (bias is None or bias.is_contiguous()):
        if n <= 5 and (m == 1 or m > 8) and (is_dense or rocm.on_gfx11()) and _fits_cache(weight, n):  # wvSplitK
            return True
        if n == 1 and m % 4 == 0 and k <= 8192 and bias is None and is_dense:  # LLMM1, which is wrong on wave32
            return card.arch.wave == 64
        may_swmmac = is_dense and x.dim() == 2 and 5 <= n <= 8 and k % 32 == 0
        if may_swmmac and hasattr(_custom_ops, "swmmac_gemm") and rocm.on_rdna4():  # 0.33.0 lacks it.
            return True
        may_split_k = rocm.on_gfx950() and is_dense and x.dim() == 2 and n >= 10 and k > 512 and m % 16 == 0
        if may_split_k and layers.wvsplitkrc_dispatch(n, k, m, card.arch.compute_units)[1]:
            return True
    return bool(rocm_aiter_ops.is_tgemm_enabled())


def _fits_cache(weight: Tensor, n: int) -> bool:
    """wvSplitK reads the weight once for each token, so vLLM spares it those that exceed the L3. 0.33.0 did not."""
    limit = getattr(layers, "_skinny_gemm_max_weight_bytes", None)
    return n <= 1 or limit is None or weight.nbytes <= limit()
