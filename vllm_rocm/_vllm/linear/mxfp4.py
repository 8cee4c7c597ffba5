"""Linear layers with MXFP4 weights. Their activations stay in 16 bits, whatever the checkpoint would round them to."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import MxFp4LinearKernel
from vllm.model_executor.utils import replace_parameter

from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.linear.kernel_lists import ListedKernel
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._vllm.tiles import TilesInLayer
from vllm_rocm._weights.mxfp4 import Mxfp4Weight


class VllmRocmMxfp4LinearKernel(ListedKernel, MxFp4LinearKernel):
    feature = "mxfp4"
    fields = "activation_quant_key"

    @classmethod
    def choose(cls, config: Any) -> type:
        return type(kernels.init_mxfp4_linear_kernel(config.activation_quant_key))

    def convert(self, layer: Any) -> TilesInLayer:
        weight = Mxfp4Weight(layer.weight.data, layer.weight_scale.data)
        return TilesInLayer.put(layer, weight._packed(), "weight", "weight_scale")

    def restore(self, layer: Any) -> None:
        weight = self.tiles.of(layer).row_major()
        replace_parameter(layer, "weight", weight.codes)
        replace_parameter(layer, "weight_scale", weight.scales)


def prepare() -> None:
    hooks.require_attributes(kernels, "_POSSIBLE_MXFP4_KERNELS init_mxfp4_linear_kernel")


def take_over(policy: Policy) -> None:
    VllmRocmMxfp4LinearKernel.lead(kernels._POSSIBLE_MXFP4_KERNELS, policy)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return VllmRocmMxfp4LinearKernel.serves(layer)
