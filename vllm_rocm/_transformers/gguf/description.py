"""The config that a file's keys describe. A key that might change the model's maths is honoured or refused."""

import re
from typing import Any, NamedTuple

from vllm_rocm._transformers.gguf.architectures import ARCHITECTURES
from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.gguf.header import FileTensor
from vllm_rocm._transformers.gguf.keys import Keys
from vllm_rocm._transformers.gguf.usual import Architecture, Described, ModelSettings
from vllm_rocm._transformers.gguf.vocabulary.special_tokens import token_settings

# Publishers add keys of their own, which only say who made the file. These are llama.cpp's, outside the architecture's.
_CHANGES_THE_MATHS = re.compile(r"prism\.|adapter\.|diffusion\.|xielu\.")
# These repeat what a tensor's shape says, or only concern other uses of the model.
_HARMLESS = ("vocab_size", "tensor_data_layout", "pooling_type")


class ModelDescription(NamedTuple):
    architecture: Architecture
    text_settings: ModelSettings
    tensors: dict[str, FileTensor]
    mtp_layers: int

    @property
    def settings(self) -> ModelSettings:
        return self.architecture.whole_config(self.text_settings)


def describe_file(file: GgufFile, tensors: dict[str, FileTensor] | None = None) -> ModelDescription:
    """`tensors` take the place of the file's own."""
    architecture = ARCHITECTURES.get(file.architecture)
    if architecture is None:
        known = ", ".join(sorted(ARCHITECTURES))
        raise ValueError(f"its architecture is {file.architecture!r}, which is unsupported; expected one of {known}")
    tensors = tensors or file.tensors(architecture.host_table)
    _refuse([key for key in file.keys if _CHANGES_THE_MATHS.match(key)])
    keys = Keys(file.keys, f"{file.architecture}.")
    blocks = keys.count("block_count")
    layers = blocks
    if architecture.only_drafts:
        keys.expect("nextn_predict_layers", blocks)
    else:
        layers -= keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    keys.expect("attention.causal", True)
    keys.ignore(*_HARMLESS)
    settings: dict[str, Any] = architecture.settings(Described(keys, tensors, layers))
    _refuse(keys.unread())
    # Some files were stripped of the MTP layers that their keys still count.
    mtp_layers = blocks - layers if any(name.startswith(f"blk.{layers}.") for name in tensors) else 0
    if mtp_layers:
        settings[architecture.mtp_count_setting] = mtp_layers
    tokens = token_settings(file, settings["vocab_size"], settings.get("eos_token_id"))
    return ModelDescription(architecture, settings | tokens, tensors, mtp_layers)


def _refuse(keys: list[str]) -> None:
    if keys:
        raise ValueError(f"its key {keys[0]} may change what the model computes, and is unsupported")
