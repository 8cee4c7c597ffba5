"""The GGUF plugin's config still says which layers are quantized, and ours are the methods that they get.

Plugins run in no fixed order, so a config that we registered under its name could be replaced by its own.
"""

import importlib.util
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_rocm._vllm import hooks, report, self_check, signatures, vllms_copy
from vllm_rocm._vllm.gguf import repairs
from vllm_rocm._vllm.gguf.linear import VllmRocmGgufEmbeddingMethod, VllmRocmGgufLinearMethod
from vllm_rocm._vllm.policy import Policy

_IS_INSTALLED = importlib.util.find_spec("vllm_gguf_plugin") is not None
# By the names of the plugin's classes. A subclass of one may store its weights otherwise.
_METHODS = {"GGUFLinearMethod": VllmRocmGgufLinearMethod, "GGUFEmbeddingMethod": VllmRocmGgufEmbeddingMethod}


def _method_for(config: Any, layer: nn.Module, prefix: str, theirs: Any) -> Any:
    if isinstance(layer, RoutedExperts):
        # The plugin's method has no place for experts of floats, and None stands for vLLM's own.
        return None if any(name.startswith(f"{prefix}.0.") for name in config.unquantized_modules) else theirs
    with report.skipping_on_error("gguf"):
        if ours := _METHODS.get(type(theirs).__name__):
            reason = signatures.new_option(theirs) or self_check.why_not("gguf", torch.get_default_dtype())
            return theirs if report.leaves("gguf", reason) else ours(prefix)
    return theirs


def prepare() -> None:
    if not _IS_INSTALLED:
        return
    from vllm_gguf_plugin import quantization

    hooks.require_attributes(quantization, " ".join(_METHODS))
    refusal = vllms_copy.refusal("gguf")
    for name, ours in _METHODS.items():
        theirs = getattr(quantization, name)
        fallbacks = dict.fromkeys(("apply", "embedding", "tie_weights", "process_weights_after_loading"), refusal)
        signatures.adapt_overrides("gguf", ours, theirs, **fallbacks)
        signatures.watch_constructor(theirs, "quant_config")


def take_over(policy: Policy) -> None:
    if not _IS_INSTALLED:
        return
    from vllm_gguf_plugin import GGUFConfig

    theirs = GGUFConfig.get_quant_method

    def get_quant_method(config: Any, layer: nn.Module, prefix: str) -> Any:
        return _method_for(config, layer, prefix, theirs(config, layer, prefix))

    repairs.install()
    hooks.replace(GGUFConfig, "get_quant_method", signatures.adapted("gguf", get_quant_method, theirs, theirs))


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return isinstance(getattr(layer, "quant_method", None), VllmRocmGgufLinearMethod)
