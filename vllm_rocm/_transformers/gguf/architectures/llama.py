"""Llama, Mistral, Mixtral, Ministral 3 and SmolLM3.

The converter moves each pair that RoPE turns in q and k next to each other.
"""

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


def _mistral3(file: Described) -> ModelSettings:
    """Mistral Small 3's text model is a plain Mistral. Ministral 3 also scales its queries by their position."""
    keys = file.keys
    beta = keys.number("attention.temperature_scale", 0)
    divisor = keys.number("rope.scaling.yarn_log_multiplier", 0)
    if not beta and not divisor:
        return _settings(file)
    settings = usual_settings(file, "ministral3")
    if settings["rope_parameters"]["rope_type"] != "yarn":
        raise ValueError("it scales its attention as Ministral 3 does, which is unsupported without YaRN")
    # The file lacks `mscale`, which llama.cpp takes to be one.
    settings["rope_parameters"] |= {"llama_4_scaling_beta": beta, "mscale": 1.0, "mscale_all_dim": divisor}
    return settings | {"sliding_window": keys.size("attention.sliding_window", 0, least=0) or None}


def _smollm3(file: Described) -> ModelSettings:
    """Older files don't say which layers have no RoPE. It is every fourth."""
    usual = [(index + 1) % 4 != 0 for index in range(file.layers)]
    has_rope = file.keys.numbers("attention.rope_pattern", file.layers, usual)
    return usual_settings(file, "smollm3") | biases(file) | {"no_rope_layers": list(map(int, has_rope))}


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


ARCHITECTURES = {
    "llama": Architecture(_settings, source),
    "mistral3": Architecture(_mistral3, source),
    "smollm3": Architecture(_smollm3, source),
}
