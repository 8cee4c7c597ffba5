"""Two faults in how the GGUF plugin reads a file, without which it could not serve Llama or Qwen3's experts."""

import functools
from collections.abc import Callable
from importlib import metadata
from typing import Any
from unittest import mock

from torch import Tensor

from vllm_rocm._transformers.gguf.architectures.llama import in_halves
from vllm_rocm._vllm import hooks, report

_LEAVES_Q_AND_K = "0.0.5"  # A later release may restore them in any of several ways, and doing so twice is as wrong.
_REORDERED_MODELS = ("llama", "granite")
_REORDERED_TENSORS = tuple(f".{layer}_proj.{tensor}" for layer in "qk" for tensor in ("qweight", "weight", "bias"))


def install() -> None:
    from vllm_gguf_plugin.weights_adapter import GGUFWeightsAdapter

    for name, repaired in (("transform_weight", _restoring_q_and_k), ("build_name_map", _knowing_joined_experts)):
        hooks.replace(GGUFWeightsAdapter, name, repaired(getattr(GGUFWeightsAdapter, name)))


def _restoring_q_and_k(transform: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """llama.cpp's converter reorders their rows. The plugin does not undo that, so the model's answers are nonsense."""
    release = metadata.version("vllm-gguf-plugin")

    @functools.wraps(transform)
    def transform_weight(adapter: Any, hf_name: str, *args: Any, **kwargs: Any) -> Tensor:
        weight = transform(adapter, hf_name, *args, **kwargs)
        config = adapter.config
        if config.model_type not in _REORDERED_MODELS or not hf_name.endswith(_REORDERED_TENSORS):
            return weight
        if release != _LEAVES_Q_AND_K:
            report.warn(
                f"vllm_rocm leaves the order of q's and k's rows to vllm-gguf-plugin {release}. It corrects that only "
                f"for {_LEAVES_Q_AND_K}, which gets it wrong."
            )
            return weight
        heads = config.num_attention_heads if ".q_proj." in hf_name else config.num_key_value_heads
        return in_halves(weight, len(weight) // heads)

    return transform_weight


def _knowing_joined_experts(build: Callable[..., dict[str, str]]) -> Callable[..., dict[str, str]]:
    """The plugin wants a GGUF name for each of transformers' tensors, even the joined gate and up that no file has."""

    @functools.wraps(build)
    def build_name_map(*args: Any, **kwargs: Any) -> dict[str, str]:
        from gguf import MODEL_ARCH, MODEL_TENSOR, MODEL_TENSORS

        tensors = [*MODEL_TENSORS[MODEL_ARCH.QWEN3MOE], MODEL_TENSOR.FFN_GATE_UP_EXP]
        with mock.patch.dict(MODEL_TENSORS, {MODEL_ARCH.QWEN3MOE: tensors}):
            return build(*args, **kwargs)

    return build_name_map
