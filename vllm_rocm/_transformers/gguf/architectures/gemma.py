"""Gemma 2, and Gemma 3's text model. The file's norms hold 1 + weight."""

from vllm_rocm._transformers.gguf.sources import Source, less_one
from vllm_rocm._transformers.gguf.usual import (
    Architecture,
    Described,
    ModelSettings,
    Wanted,
    usual_settings,
    usual_source,
    window_and_rope,
    windowed_layers,
)

STEMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def _gemma2(file: Described) -> ModelSettings:
    settings = _settings(file, "gemma2", layers_of_27b=46)
    file.keys.expect("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    return settings | {
        "sliding_window": file.keys.size("attention.sliding_window", 4096),
        "layer_types": windowed_layers(file, 2),
        "attn_logit_softcapping": file.keys.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.keys.number("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(file: Described) -> ModelSettings:
    settings = _settings(file, "gemma3_text", layers_of_27b=62)
    softcap = file.keys.number("final_logit_softcapping", 0) or None
    return settings | window_and_rope(file, settings, 6, 10000.0) | {"final_logit_softcapping": softcap}


def _settings(file: Described, model_type: str, layers_of_27b: int) -> ModelSettings:
    """No key gives the scale of attention's scores. Only the 27B models don't take it from the size of a head."""
    settings = usual_settings(file, model_type)
    share = settings["hidden_size"] // settings["num_attention_heads"]
    return settings | {"query_pre_attn_scalar": share if file.layers == layers_of_27b else settings["head_dim"]}


def _source(wanted: Wanted) -> Source:
    rows = usual_source(wanted)
    return less_one(rows) if wanted.module.endswith("norm") else rows


ARCHITECTURES = {"gemma2": Architecture(_gemma2, _source, STEMS), "gemma3": Architecture(_gemma3, _source, STEMS)}
