"""Linear layers with MXFP4 weights. Their activations stay in 16 bits, whatever the checkpoint would round them to."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import MxFp4LinearKernel, MxFp4LinearLayerConfig

from vllm_rocm._ops.quantized import QUANTIZED_LINEAR
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.kernel_lists import ListedKernel
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._weights.mxfp4 import Mxfp4Weight


class VllmRocmMxfp4LinearKernel(ListedKernel, MxFp4LinearKernel):
    family = "mxfp4"
    exceeds_fp16 = True  # Until the weights are measured.

    @classmethod
    def executed_activation_key(cls, activation_quant_key: object) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.exceeds_fp16 = Mxfp4Weight(layer.weight.data, layer.weight_scale.data)._exceeds_fp16

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return QUANTIZED_LINEAR(x, layer.weight.data, layer.weight_scale.data, None, self.exceeds_fp16, bias)


def prepare() -> None:
    hooks.require_parameters(MxFp4LinearLayerConfig, "activation_quant_key")
    hooks.require_parameters(MxFp4LinearKernel.apply_weights, "layer x bias")
    hooks.require_attributes(kernels, "_POSSIBLE_MXFP4_KERNELS")
    hooks.require_concrete(VllmRocmMxfp4LinearKernel)


def take_over(policy: Policy) -> None:
    VllmRocmMxfp4LinearKernel.lead(kernels._POSSIBLE_MXFP4_KERNELS, policy)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return VllmRocmMxfp4LinearKernel.serves(layer)
