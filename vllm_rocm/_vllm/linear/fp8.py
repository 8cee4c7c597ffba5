"""Linear layers with fp8 weights. Their activations stay in 16 bits, whatever the checkpoint would round them to."""

from typing import Any, ClassVar

import torch
from torch import nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.linear.kernel_lists import ListedKernel
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._vllm.tiles import TilesInLayer
from vllm_rocm._weights.fp8 import BLOCK, CODE_DTYPE, FP8_BY_BLOCK, FP8_BY_ROW, Fp8Weight
from vllm_rocm._weights.packed import PackedWeight


class VllmRocmFp8LinearKernel(ListedKernel, LinearKernel):
    """The scales are few, so their parameter stays beside the tiles."""

    feature = "fp8"
    # The last says how to round the activations' scales, and we have none.
    fields = "weight_quant_key activation_quant_key weight_shape input_dtype out_dtype activation_scale_ue8m0"
    list_name: ClassVar[str] = "_POSSIBLE_FP8_KERNELS"
    quantization: ClassVar[str] = "fp8_w8a8"  # The list's name in `linear_backend_per_quant`.
    is_weight_only: ClassVar[bool] = False

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        self.config = config
        self.has_blocks = _scale_cover(config) == "block"
        # For weights that another process has converted, which this one never sees before it multiplies.
        packing, _, m, k, *_ = _blank_weight(config)
        self.tiles = TilesInLayer("weight", packing, m, k, exceeds_fp16=True)

    @classmethod
    def choose(cls, config: Any) -> type:
        listed = getattr(kernels, cls.list_name)
        return kernels.choose_scaled_mm_linear_kernel(config, listed, quantization=cls.quantization)

    @classmethod
    def dtype_of(cls, config: Any) -> torch.dtype:
        return config.input_dtype

    @classmethod
    def variant_of(cls, config: Any) -> tuple[str | None, bool]:
        return _scale_cover(config), cls.is_weight_only

    @classmethod
    def unsupported(cls, config: Any) -> str | None:
        if not _scale_cover(config):
            return f"a scale covers {tuple(config.weight_quant_key.scale.group_shape)} weights"
        # Its quantizers and its latent attention count on that. It has no kernel that keeps weight-only layers small.
        if current_platform.is_fp8_fnuz() and not cls.is_weight_only:
            return "it converts the weights to e4m3fnuz"
        if config.out_dtype != config.input_dtype:
            return "the output's dtype is not the activations'"
        return WeightLayout.of(_blank_weight(config)).why_unsupported(config.input_dtype)

    def convert(self, layer: Any) -> TilesInLayer:
        self.loaded_dtype = layer.weight.dtype
        codes = layer.weight.data.view(CODE_DTYPE)
        scales = getattr(layer, _scale_name(layer)).data.float()
        if self.loaded_dtype == torch.float8_e4m3fnuz:
            # The same bits mean twice as much in e4m3fn. vLLM writes none above 224, whose bits would be its NaN.
            scales = scales / 2
        if not self.has_blocks:
            codes = codes.T
            scales = scales.reshape(-1, 1).expand(len(codes), 1)
        # vLLM dequantizes the parameters itself, for latent attention, unless this says that a kernel has moved them.
        layer.quant_method.use_deep_gemm = True
        # A model multiplies such a layer head by head, from vLLM's parameters.
        name = "weight_tiles" if getattr(layer, "is_bmm", False) else "weight"
        return TilesInLayer.put(layer, Fp8Weight(codes, scales)._packed(), name)

    def restore(self, layer: Any) -> None:
        codes = self.tiles.of(layer).row_major().codes.view(self.loaded_dtype)
        replace_parameter(layer, "weight", codes if self.has_blocks else codes.T)


class VllmRocmFp8BlockLinearKernel(VllmRocmFp8LinearKernel):
    list_name = "_POSSIBLE_FP8_BLOCK_KERNELS"
    quantization = "fp8_block_w8a8"


class VllmRocmFp8WeightOnlyLinearKernel(VllmRocmFp8LinearKernel):
    list_name = "_POSSIBLE_WFP8A16_KERNELS"
    quantization = "w8a16_fp8"
    is_weight_only = True


_KERNELS = (VllmRocmFp8LinearKernel, VllmRocmFp8BlockLinearKernel, VllmRocmFp8WeightOnlyLinearKernel)


def _scale_cover(config: Any) -> str | None:
    """What one scale covers, if our kernels take it."""
    group = config.weight_quant_key.scale.group_shape
    if tuple(group) == (BLOCK, BLOCK):
        return "block"
    if group.is_per_channel() or group.is_per_token():  # ModelOpt calls a scale for each row one for each token.
        return "channel"
    return "tensor" if group.is_per_tensor() else None


def _blank_weight(config: Any) -> PackedWeight:
    m, k = config.weight_shape
    return (FP8_BY_BLOCK if _scale_cover(config) == "block" else FP8_BY_ROW).random(m, k, config.input_dtype, "meta")


def _scale_name(layer: nn.Module) -> str:
    return "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"


def prepare() -> None:
    lists = " ".join(kernel.list_name for kernel in _KERNELS)
    hooks.require_attributes(kernels, f"{lists} choose_scaled_mm_linear_kernel")


def take_over(policy: Policy) -> None:
    for kernel in _KERNELS:
        kernel.lead(getattr(kernels, kernel.list_name), policy)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return VllmRocmFp8LinearKernel.serves(layer)
