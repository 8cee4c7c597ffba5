"""AWQ's linear layers, for which vLLM offers no choice of kernel on ROCm."""

from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig, AutoAWQLinearMethod
from vllm.model_executor.utils import replace_parameter

from vllm_rocm._ops.int4 import int4_product, unsupported_int4
from vllm_rocm._vllm import hooks, report, self_check
from vllm_rocm._weights import int4_packing
from vllm_rocm._weights.int4 import Int4Tensors, validated


class VllmRocmAwqConfig(AutoAWQConfig):
    is_active: ClassVar[bool] = False  # The config is chosen before any process may look at the cards.

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        return VllmRocmAwqLinearMethod(self) if self.is_active and type(method) is AutoAWQLinearMethod else method


class VllmRocmAwqLinearMethod(AutoAWQLinearMethod):
    """vLLM's method, until the weights are loaded and their shapes are known to suit our kernels."""

    is_ours = False

    def process_weights_after_loading(self, layer: Any) -> None:
        k = len(layer.qweight)
        groups, m = layer.scales.shape
        dtype = layer.scales.dtype
        reason = unsupported_int4(dtype, m, k, k // groups) or self_check.why_not("int4", dtype)
        self.is_ours = not report.leaves("int4", reason)
        if not self.is_ours:
            super().process_weights_after_loading(layer)
            return
        packed = int4_packing.from_awq(layer.qweight.data, layer.qzeros.data, layer.scales.data)
        for name, tensor in zip(("qweight", "scales", "qzeros"), validated(Int4Tensors(*packed)), strict=False):
            replace_parameter(layer, name, tensor)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.is_ours:
            return super().apply(layer, x, bias)
        return int4_product(x, Int4Tensors(layer.qweight, layer.scales, layer.qzeros, None), bias)


def prepare() -> None:
    """Registers at once: the process that reads the checkpoint's config may never start a GPU."""
    hooks.require_parameters(AutoAWQConfig.get_quant_method, "layer prefix")
    hooks.require_parameters(AutoAWQLinearMethod.apply, "layer x bias")
    register_quantization_config(AutoAWQConfig.get_name())(VllmRocmAwqConfig)


def take_over() -> None:
    hooks.replace(VllmRocmAwqConfig, "is_active", True)


def runs(layer: nn.Module) -> bool:
    method = getattr(layer, "quant_method", None)
    return isinstance(method, VllmRocmAwqLinearMethod) and method.is_ours
