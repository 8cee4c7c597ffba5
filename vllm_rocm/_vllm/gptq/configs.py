"""vLLM's configs for GPTQ and AutoRound. They still say which layers are quantized, and to how many bits."""

from typing import Any, ClassVar

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.scalar_type import ScalarType

from vllm_rocm._transformers.checkpoint.methods.integers import WIDTHS
from vllm_rocm._vllm import hooks, signatures, vllms_copy
from vllm_rocm._vllm.gptq.experts import GptqExpertsMethod
from vllm_rocm._vllm.gptq.linear import VllmRocmGptqLinearMethod
from vllm_rocm._vllm.gptq.tensors import GptqFormat

_VLLMS_TYPES = frozenset(AutoGPTQConfig.TYPE_MAP)  # Pairs of a width, and whether it is symmetric.
_OTHER_PACKINGS = {"auto_round", "auto_round:gptqmodel"}  # AutoRound writes these where there are zero points.


class VllmRocmGptqConfig(AutoGPTQConfig):
    TYPE_MAP: ClassVar[dict[tuple[int, bool], ScalarType]] = {
        (bits, is_symmetric): ScalarType.uint(bits, 2 ** (bits - 1) if is_symmetric else None)
        for bits in WIDTHS
        for is_symmetric in (True, False)
    } | AutoGPTQConfig.TYPE_MAP

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        usual = {"bits": self.weight_bits, "sym": self.is_sym, "group_size": self.group_size}
        own = {key: gptq_utils.get_dynamic_override(self, prefix, key, value) for key, value in usual.items()}
        is_vllms = (own["bits"], own["sym"]) in _VLLMS_TYPES
        format = GptqFormat({"quant_method": "gptq"} | self.full_config, own["bits"], own["group_size"])
        if isinstance(layer, RoutedExperts):
            is_excluded = gptq_utils.get_dynamic_override(self, prefix) is False
            is_listed = gptq_utils.is_moe_layer_gptq_quantized(prefix, self.modules_in_block_to_quantize)
            # vLLM's method for experts does not read `dynamic`, and can't hold one scale for each row.
            has_method = is_vllms and own == usual and self.group_size > 0
            if is_listed and not is_excluded and not has_method:
                return GptqExpertsMethod(format, layer.moe_config)
        elif not is_vllms:
            return gptq_utils.get_linear_quant_method(self, layer, prefix, lambda _: VllmRocmGptqLinearMethod(format))
        return super().get_quant_method(layer, prefix)


class VllmRocmAutoRoundConfig(INCConfig):
    SUPPORTED_FORMATS: ClassVar[set[str]] = INCConfig.SUPPORTED_FORMATS | _OTHER_PACKINGS
    settings: dict[str, Any]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        made = super().from_config(config)
        made.settings = config | {"quant_method": "auto-round"}
        return made

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        try:
            return super().get_quant_method(layer, prefix)
        except (NotImplementedError, ValueError):
            own = self.config_parser.resolve(layer, prefix)
            is_vllms = (own.bits, own.sym) in _VLLMS_TYPES and own.is_gptq
            if is_vllms or not own.is_wna16_int or own.is_awq or own.bits not in WIDTHS:
                raise
        format = GptqFormat(self.settings, own.bits, own.group_size)
        if isinstance(layer, LinearBase | ParallelLMHead):
            return VllmRocmGptqLinearMethod(format)
        return GptqExpertsMethod(format, layer.moe_config)


def _refuse(*_: Any, **__: Any) -> None:
    vllms_copy.refuse("integers")


def prepare() -> None:
    """Registers at once: the process that reads the checkpoint's config may never start a GPU."""
    hooks.require_attributes(gptq_utils, "get_dynamic_override get_linear_quant_method is_moe_layer_gptq_quantized")
    method = VllmRocmGptqLinearMethod
    signatures.adapt_overrides(
        "integers", method, LinearMethodBase, apply=_refuse, process_weights_after_loading=_refuse
    )
    for ours in (VllmRocmGptqConfig, VllmRocmAutoRoundConfig):
        signatures.adapt_overrides("integers", ours, *ours.__bases__)
        register_quantization_config(ours.get_name())(ours)


def take_over() -> None:
    hooks.replace(VllmRocmGptqLinearMethod, "is_active", True)


def runs(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "quant_method", None), VllmRocmGptqLinearMethod)
