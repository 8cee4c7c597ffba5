"""Unquantized linear layers, which all call one op of vLLM's."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers import utils as layers
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from vllm_rocm._ops.gemm.dense import LINEAR, MAX_TOKENS
from vllm_rocm._runtime import tuning
from vllm_rocm._runtime.cards import card_of
from vllm_rocm._vllm import hooks, probe, report, self_check, signatures
from vllm_rocm._vllm.policy import Policy

OP = "rocm_unquantized_gemm"

# A registration lasts as long as its library object.
library = torch.library.Library("vllm", "IMPL")


class _Gemm:
    """The op's kernel."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.answers: dict[Hashable, bool] = {}  # Asking vLLM takes longer than the product.

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_ours(x, weight, bias):
            return LINEAR(x, weight, bias, fallback=layers.rocm_unquantized_gemm_impl)
        return layers.rocm_unquantized_gemm_impl(x, weight, bias)

    def _is_ours(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        if weight.dim() != 2 or not weight.numel() or self_check.why_not("linear", x.dtype):
            return False
        m, k = weight.shape
        n = x.numel() // k
        # With more tokens, our op passes the call back to vLLM, and records why.
        if self.policy.replaces_hand_written or n > MAX_TOKENS or not self._vllm_has_kernel(x, weight, bias):
            return True
        return self.policy.prefers_ours or self.policy.won(tuning.call_key(x.dtype, n, m, k))

    def _vllm_has_kernel(self, *arguments: Any) -> bool:
        layouts = tuple(None if each is None else (each.shape, each.stride(), each.dtype) for each in arguments)
        if layouts not in self.answers:
            self.answers[layouts] = vllms_kernel(*arguments) is not None
        return self.answers[layouts]


def vllms_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Callable[..., Tensor] | None:
    """vLLM's product, if it would give this call to a right kernel, its own or AITER's, rather than to the BLAS."""
    kernel = probe.kernel_of(layers.rocm_unquantized_gemm_impl, x, weight, bias)
    is_wrong = kernel == "LLMM1" and card_of(x).arch.wave == 32
    return None if kernel == probe.BLAS or is_wrong else layers.rocm_unquantized_gemm_impl


def prepare() -> None:
    hooks.require_schema(getattr(torch.ops.vllm, OP).default, LINEAR.opaque)
    hooks.require_attributes(layers, "rocm_unquantized_gemm_impl")
    hooks.require_attributes(envs, "VLLM_ROCM_USE_SKINNY_GEMM")


def take_over(policy: Policy) -> None:
    if report.leaves("linear", None if envs.VLLM_ROCM_USE_SKINNY_GEMM else "VLLM_ROCM_USE_SKINNY_GEMM is 0"):
        return
    op = getattr(torch.ops.vllm, OP).default
    kernel = signatures.adapted("linear", _Gemm(policy), op, layers.rocm_unquantized_gemm_impl)
    hooks.replace_kernel(library, OP, kernel, "CUDA")


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    method = getattr(layer, "quant_method", None)
    is_head = isinstance(layer, ParallelLMHead) and isinstance(method, UnquantizedEmbeddingMethod)
    if not envs.VLLM_ROCM_USE_SKINNY_GEMM or not (is_head or isinstance(method, UnquantizedLinearMethod)):
        return False
    weight: Any = layer.weight
    return weight.dim() == 2 and not self_check.why_not("linear", weight.dtype)
