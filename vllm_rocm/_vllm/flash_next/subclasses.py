"""vLLM has no registry for these layers. So it builds its own, and one that we take over then changes its class."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import get_current_vllm_config
from vllm.models.qwen4_exp.amd.model import Qwen4ExpModel

from vllm_rocm._vllm import hooks, report, signatures


def require_an_eager_model() -> None:
    """Our layers choose their launches by the number of tokens, and a compiled graph would keep the first choice."""
    if issubclass(Qwen4ExpModel, TorchCompileWithNoGuardsWrapper):
        raise hooks.HookChangedError(f"{Qwen4ExpModel.__name__} is compiled")


def convert_when_built(feature: str, theirs: Any, ours: type, why_not: Callable[[Any], str | None]) -> None:
    """`ours` is a subclass of `theirs` with no constructor of its own."""
    build = theirs.__init__

    @functools.wraps(build)
    def build_and_choose(layer: Any, *args: Any, **kwargs: Any) -> None:
        build(layer, *args, **kwargs)
        with report.skipping_on_error(feature):
            reason = signatures.new_option(layer) or _why_not_any(layer, theirs) or why_not(layer)
            if not report.leaves(feature, reason):
                layer.__class__ = ours

    hooks.replace(theirs, "__init__", build_and_choose)


def _why_not_any(layer: Any, theirs: type) -> str | None:
    config = get_current_vllm_config()
    if type(layer) is not theirs:
        return f"the layer is a {type(layer).__name__}"
    if config.lora_config is not None:  # We read the weights of linear layers, past their adapters.
        return "LoRA is on"
    if config.kernel_config.monokernel:
        return "--monokernel is set"
    return None
