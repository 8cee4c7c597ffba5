"""Linear layers with MXFP4 weights. Their activations stay in 16 bits, whatever the checkpoint would round them to."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import MxFp4LinearKernel

from vllm_rocm._ops.gemm.quantized import quantized_linear
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.linear.kernel_lists import ListedKernel
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._weights.mxfp4 import MXFP4, Mxfp4Weight
from vllm_rocm._weights.packed import PackedWeight


class VllmRocmMxfp4LinearKernel(ListedKernel, MxFp4LinearKernel):
    feature = "mxfp4"
    fields = "activation_quant_key"
    exceeds_fp16 = True  # Until the weights are measured.

    @classmethod
    def choose(cls, config: Any) -> type:
        return type(kernels.init_mxfp4_linear_kernel(config.activation_quant_key))

    def convert(self, layer: Any) -> None:
        self.exceeds_fp16 = Mxfp4Weight(layer.weight.data, layer.weight_scale.data)._exceeds_fp16

    def product(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = PackedWeight(MXFP4.id, layer.weight.data, layer.weight_scale.data, exceeds_fp16=self.exceeds_fp16)
        return quantized_linear(x, weight, bias)


def prepare() -> None:
    hooks.require_attributes(kernels, "_POSSIBLE_MXFP4_KERNELS init_mxfp4_linear_kernel")


def take_over(policy: Policy) -> None:
    VllmRocmMxfp4LinearKernel.lead(kernels._POSSIBLE_MXFP4_KERNELS, policy)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return VllmRocmMxfp4LinearKernel.serves(layer)
