"""Linear layers with fp8 weights. Their activations stay in 16 bits, whatever the checkpoint would round them to."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import FP8ScaledMMLinearLayerConfig
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from vllm_rocm import _plan
from vllm_rocm._ops.formats import WeightLayout, random_weight
from vllm_rocm._ops.quantized import QUANTIZED_LINEAR
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.kernel_lists import ListedKernel
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._weights.fp8 import BLOCK, Fp8Weight


class VllmRocmFp8LinearKernel(ListedKernel, LinearKernel):
    """The parameters keep vLLM's layout, because latent attention reads them too."""

    family = "fp8"
    exceeds_fp16 = True  # Until the weights are measured.

    def __init__(self, config: FP8ScaledMMLinearLayerConfig, layer_param_names: object = None) -> None:
        self.config = config
        self.has_blocks = _has_blocks(config)

    @classmethod
    def executed_activation_key(cls, activation_quant_key: object) -> None:
        return None

    @classmethod
    def dtype_of(cls, config: FP8ScaledMMLinearLayerConfig) -> torch.dtype:
        return config.input_dtype

    @classmethod
    def unsupported(cls, config: FP8ScaledMMLinearLayerConfig) -> str | None:
        group = config.weight_quant_key.scale.group_shape
        # ModelOpt calls a scale for each row one for each token.
        if not (_has_blocks(config) or group.is_per_tensor() or group.is_per_channel() or group.is_per_token()):
            return f"a scale covers {tuple(group)} weights"
        if current_platform.is_fp8_fnuz():  # Its quantizers and its latent attention count on that.
            return "it converts the weights to e4m3fnuz"
        if config.out_dtype != config.input_dtype:
            return "the output's dtype is not the activations'"
        name = "fp8-block" if _has_blocks(config) else "fp8"
        m, k = config.weight_shape
        codes, scales, _ = random_weight(name, m, k, config.input_dtype, "meta")
        problem = WeightLayout.of(codes, scales).problem("product", config.input_dtype, 1)
        return _plan.gemm_unsupported(cls.policy.cards[0].arch, problem)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        name = _scale_name(layer)
        replace_parameter(layer, name, getattr(layer, name).data.float().contiguous())
        self.exceeds_fp16 = Fp8Weight(*self._tensors(layer))._exceeds_fp16

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return QUANTIZED_LINEAR(x, *self._tensors(layer), None, self.exceeds_fp16, bias)

    def _tensors(self, layer: Any) -> tuple[Tensor, Tensor]:
        scales = getattr(layer, _scale_name(layer)).data
        if self.has_blocks:
            return layer.weight.data, scales
        codes = layer.weight.data.T
        return codes, scales.view(-1, 1).expand(len(codes), 1)


# Each of vLLM's lists gets a class of its own, which remembers the kernels behind it.
class VllmRocmFp8BlockLinearKernel(VllmRocmFp8LinearKernel):
    pass


class VllmRocmFp8WeightOnlyLinearKernel(VllmRocmFp8LinearKernel):
    pass


_LISTS = {
    "_POSSIBLE_FP8_KERNELS": VllmRocmFp8LinearKernel,
    "_POSSIBLE_FP8_BLOCK_KERNELS": VllmRocmFp8BlockLinearKernel,
    "_POSSIBLE_WFP8A16_KERNELS": VllmRocmFp8WeightOnlyLinearKernel,
}


def _has_blocks(config: FP8ScaledMMLinearLayerConfig) -> bool:
    return tuple(config.weight_quant_key.scale.group_shape) == (BLOCK, BLOCK)


def _scale_name(layer: nn.Module) -> str:
    return "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"


def prepare() -> None:
    fields = "weight_quant_key activation_quant_key weight_shape input_dtype out_dtype"
    hooks.require_parameters(FP8ScaledMMLinearLayerConfig, fields)
    hooks.require_parameters(LinearKernel.apply_weights, "layer x bias")
    hooks.require_attributes(kernels, " ".join(_LISTS))
    hooks.require_concrete(VllmRocmFp8LinearKernel)


def take_over(policy: Policy) -> None:
    for name, kernel in _LISTS.items():
        kernel.lead(getattr(kernels, name), policy)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return VllmRocmFp8LinearKernel.serves(layer)
