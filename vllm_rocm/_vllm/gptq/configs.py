"""vLLM's configs for GPTQ and AutoRound. They still say which layers are quantized, and to how many bits."""

from typing import Any, ClassVar

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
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
        format = GptqFormat({"quant_method": "gptq"} | self.full_config, own["bits"], own["group_size"])
        is_vllms = _is_vllms(layer, format, own["sym"])
        if isinstance(layer, RoutedExperts):
            is_excluded = gptq_utils.get_dynamic_override(self, prefix) is False
            is_listed = gptq_utils.is_moe_layer_gptq_quantized(prefix, self.modules_in_block_to_quantize)
            # vLLM's method for experts does not read `dynamic`.
            if is_listed and not is_excluded and not (is_vllms and own == usual):
                return GptqExpertsMethod(format, layer.moe_config)
        elif not is_vllms:
            return gptq_utils.get_linear_quant_method(self, layer, prefix, lambda _: VllmRocmGptqLinearMethod(format))
        return super().get_quant_method(layer, prefix)


class VllmRocmAutoRoundConfig(INCConfig):
    settings: dict[str, Any]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """The other packings differ from GPTQ's only in their zero points, which only our layers read."""
        packing = {"packing_format": "auto_round:auto_gptq"} if config.get("packing_format") in _OTHER_PACKINGS else {}
        made = super().from_config(config | packing)
        made.settings = config | {"quant_method": "auto-round"}
        return made

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        try:
            theirs = super().get_quant_method(layer, prefix)
        except (NotImplementedError, ValueError):
            if ours := self._our_method(layer, prefix):
                return ours
            raise
        is_dense = theirs is None or isinstance(theirs, UnquantizedLinearMethod | UnquantizedFusedMoEMethod)
        return theirs if is_dense else self._our_method(layer, prefix) or theirs

    def _our_method(self, layer: nn.Module, prefix: str) -> Any:
        own = self.config_parser.resolve(layer, prefix)
        if not own.is_wna16_int or not own.is_gptq or own.bits not in WIDTHS:
            return None
        format = GptqFormat(self.settings, own.bits, own.group_size)
        if _is_vllms(layer, format, own.sym):
            return None
        if isinstance(layer, RoutedExperts):
            return GptqExpertsMethod(format, layer.moe_config)
        return VllmRocmGptqLinearMethod(format) if isinstance(layer, LinearBase | ParallelLMHead) else None


def _is_vllms(layer: nn.Module, format: GptqFormat, is_symmetric: bool) -> bool:
    """vLLM's method for experts can't hold one scale for each row."""
    if isinstance(layer, RoutedExperts) and format.group_size <= 0:
        return False
    return (format.bits, is_symmetric) in _VLLMS_TYPES


def prepare() -> None:
    """Registers at once: the process that reads the checkpoint's config may never start a GPU."""
    hooks.require_attributes(gptq_utils, "get_dynamic_override get_linear_quant_method is_moe_layer_gptq_quantized")
    fallbacks = dict.fromkeys(("apply", "process_weights_after_loading"), vllms_copy.refusal("integers"))
    signatures.adapt_overrides("integers", VllmRocmGptqLinearMethod, LinearMethodBase, **fallbacks)
    for ours in (VllmRocmGptqConfig, VllmRocmAutoRoundConfig):
        signatures.adapt_overrides("integers", ours, *ours.__bases__)
        register_quantization_config(ours.get_name())(ours)


def take_over() -> None:
    hooks.replace(VllmRocmGptqLinearMethod, "is_active", True)


def runs(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "quant_method", None), VllmRocmGptqLinearMethod)
