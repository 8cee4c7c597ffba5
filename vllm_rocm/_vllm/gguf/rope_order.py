"""llama.cpp's converter reorders the rows of Llama's q and k. The GGUF plugin does not undo that, so it talks nonsense."""

import functools
from importlib import metadata
from typing import Any

from torch import Tensor

from vllm_rocm._transformers.gguf.architectures.llama import in_halves
from vllm_rocm._vllm import hooks, report

_FAULTY_RELEASE = "0.0.5"  # A later one may undo it in any of several ways, and doing so twice is as wrong.
_MODEL_TYPES = ("llama", "granite")
_TENSORS = tuple(f".{layer}_proj.{tensor}" for layer in "qk" for tensor in ("qweight", "weight", "bias"))


def restore() -> None:
    from vllm_gguf_plugin.weights_adapter import GGUFWeightsAdapter

    theirs = GGUFWeightsAdapter.transform_weight
    release = metadata.version("vllm-gguf-plugin")

    @functools.wraps(theirs)
    def transform_weight(adapter: Any, hf_name: str, weight: Tensor) -> Tensor:
        weight = theirs(adapter, hf_name, weight)
        config = adapter.config
        if config.model_type not in _MODEL_TYPES or not hf_name.endswith(_TENSORS):
            return weight
        if release != _FAULTY_RELEASE:
            report.warn(
                f"vllm_rocm leaves the order of q's and k's rows to vllm-gguf-plugin {release}. It corrects that only "
                f"for {_FAULTY_RELEASE}, which gets it wrong."
            )
            return weight
        heads = config.num_attention_heads if ".q_proj." in hf_name else config.num_key_value_heads
        return in_halves(weight, len(weight) // heads)

    hooks.replace(GGUFWeightsAdapter, "transform_weight", transform_weight)
