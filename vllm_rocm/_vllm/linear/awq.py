"""AWQ's linear layers, where vLLM offers no choice of kernel. Which those are depends on the release and the sizes."""

from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig, AutoAWQLinearMethod
from vllm.model_executor.utils import replace_parameter

from vllm_rocm._ops.core.layout import MAX_ALIGNMENT
from vllm_rocm._ops.gemm.quantized import quantized_linear
from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._vllm import hooks, report, self_check, signatures
from vllm_rocm._vllm.tiles import TilesInLayer
from vllm_rocm._vllm.vllms_copy import VllmsCopy
from vllm_rocm._weights import int4_packing
from vllm_rocm._weights.int4 import INT4, Int4Weight
from vllm_rocm._weights.nibbles import EVEN_FIRST, pack, pack_zeros, unpack, unpack_zeros

_NAMES = ("qweight", "scales", "qzeros")


class VllmRocmAwqConfig(AutoAWQConfig):
    is_active: ClassVar[bool] = False  # The config is chosen before any process may look at the cards.

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        if self.is_active and type(method) is AutoAWQLinearMethod:
            method.__class__ = VllmRocmAwqLinearMethod  # So it keeps whatever vLLM's constructor was given.
        return method


class VllmRocmAwqLinearMethod(AutoAWQLinearMethod):
    """vLLM's method, until the weights are loaded and their shapes are known to suit our kernels."""

    is_ours = False

    def process_weights_after_loading(self, layer: Any) -> None:
        with report.skipping_on_error("int4"):
            self.is_ours = not report.leaves("int4", signatures.new_option(self) or _why_not(layer))
        if not self.is_ours:
            super().process_weights_after_loading(layer)
            return
        packed, scales, zeros, _ = int4_packing.from_awq(layer.qweight.data, layer.qzeros.data, layer.scales.data)
        if zeros is None:  # They are all 8, and those of a reloaded checkpoint need not be.
            zeros = pack_zeros(scales.new_full(scales.shape, 8))
        weight = Int4Weight(packed, scales, zeros)._packed()
        self.tiles = TilesInLayer.put(layer, weight, "qweight", "qzeros", "scales")
        if signatures.is_adapted(self.apply):
            self.copy = VllmsCopy("int4", layer, self._restore)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.is_ours:
            return super().apply(layer, x, bias)
        return quantized_linear(x, self.tiles.of(layer), bias)

    def _restore(self, layer: Any) -> None:
        _, packed, scales, zeros, _ = self.tiles.of(layer).row_major()
        assert zeros is not None
        for name, tensor in stored(unpack(packed, EVEN_FIRST), scales, unpack_zeros(zeros, len(scales))).items():
            replace_parameter(layer, name, tensor)
        super().process_weights_after_loading(layer)

    def _apply_with_vllm(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return super().apply(self.copy.get()[1] if self.is_ours else layer, *args, **kwargs)


def _why_not(layer: Any) -> str | None:
    k = len(layer.qweight)
    groups, m = layer.scales.shape
    dtype = layer.scales.dtype
    layout = WeightLayout(INT4.id, m, k, MAX_ALIGNMENT, k // groups, dtype)
    return layout.why_unsupported(dtype) or self_check.why_not("int4", dtype, True)


def stored(codes: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Tensor]:
    """A checkpoint's tensors, from unpacked ones that have the output features first."""
    tensors = pack(codes.T, EVEN_FIRST), scales.T.contiguous(), pack(zeros.T, EVEN_FIRST)
    return dict(zip(_NAMES, tensors, strict=True))


def prepare() -> None:
    """Registers at once: the process that reads the checkpoint's config may never start a GPU."""
    method = VllmRocmAwqLinearMethod
    signatures.adapt_overrides("int4", VllmRocmAwqConfig, AutoAWQConfig)
    signatures.adapt_overrides("int4", method, AutoAWQLinearMethod, apply=method._apply_with_vllm)
    signatures.watch_constructor(AutoAWQLinearMethod, "quant_config")
    register_quantization_config(AutoAWQConfig.get_name())(VllmRocmAwqConfig)


def take_over() -> None:
    hooks.replace(VllmRocmAwqConfig, "is_active", True)


def runs(layer: nn.Module) -> bool:
    method = getattr(layer, "quant_method", None)
    return isinstance(method, VllmRocmAwqLinearMethod) and method.is_ours
