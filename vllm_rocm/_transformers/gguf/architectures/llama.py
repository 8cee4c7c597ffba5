"""Llama, Mistral and Mixtral. The converter moves each pair that RoPE turns in q and k next to each other."""

from torch import Tensor

from vllm_rocm._transformers.gguf.sources import FileRows
from vllm_rocm._transformers.gguf.usual import (
    Architecture,
    Described,
    ModelSettings,
    Wanted,
    expert_width,
    softmax_experts,
    usual_settings,
    usual_source,
)


def _settings(file: Described) -> ModelSettings:
    window = file.keys.size("attention.sliding_window", 0, least=0) or None
    if file.keys.count("expert_count", 0, least=0):
        experts = softmax_experts(file, "num_local_experts") | {"intermediate_size": expert_width(file)}
        return usual_settings(file, "mixtral") | experts | {"sliding_window": window}
    if window:
        return usual_settings(file, "mistral") | {"sliding_window": window}
    return usual_settings(file, "llama") | biases(file)


def biases(file: Described) -> ModelSettings:
    return {"attention_bias": file.has_qkv_biases, "mlp_bias": file.any_layer_has("ffn_up.bias")}


def source(wanted: Wanted) -> FileRows:
    rows = usual_source(wanted)
    if wanted.module not in ("self_attn.q_proj", "self_attn.k_proj"):
        return rows
    return rows.picked(lambda numbers: in_halves(numbers, wanted.config.head_dim))


def in_halves(rows: Tensor, head_dim: int) -> Tensor:
    """Undoes the converter's order: each head gets the first row of every pair, and then the second."""
    return rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


# mistral3 is the text model of Mistral Small 3.
ARCHITECTURES = dict.fromkeys(("llama", "mistral3"), Architecture(_settings, source))
