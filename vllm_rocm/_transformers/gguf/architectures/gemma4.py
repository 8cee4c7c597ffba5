"""Gemma 4's text model, and its assistant. Unlike Gemma 3's, their norms are stored as they are."""

import re

from vllm_rocm._transformers.gguf.architectures import gemma
from vllm_rocm._transformers.gguf.rope import proportional_rope
from vllm_rocm._transformers.gguf.sources import FileBlock, Source
from vllm_rocm._transformers.gguf.usual import (
    Architecture,
    Described,
    ModelSettings,
    Wanted,
    expert_width,
    usual_sizes,
    usual_source,
    windowed_layers,
)

_STEMS = gemma.STEMS | {
    "router.proj": "ffn_gate_inp",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
}
_VECTORS = {
    "layer_scalar": "layer_output_scale.weight",
    "scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}


def _settings(file: Described) -> ModelSettings:
    keys = file.keys
    shared = keys.size("attention.shared_kv_layers", 0, least=0, most=file.layers)
    widths = keys.each_layer("feed_forward_length", file.layers)
    kv_heads = keys.each_layer("attention.head_count_kv", file.layers)
    layer_types = windowed_layers(file, 6)
    if layer_types[-1] != "full_attention":
        raise ValueError("its last layer has a window, which transformers' Gemma 4 does not allow")
    full = [index for index, kind in enumerate(layer_types) if kind == "full_attention"]
    window_kv_heads = next((kv_heads[index] for index in range(file.layers) if index not in full), kv_heads[0])
    window_head, full_head = (_head_size(file, end) for end in ("_swa", ""))
    has_values = any(f"blk.{full[0]}.attn_{name}.weight" in file.tensors for name in ("v", "qkv"))
    heads = {str(index): {"head_dim": full_head, "num_key_value_heads": kv_heads[index]} for index in full}
    window_rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10000.0)}
    full_rope = proportional_rope(keys, file.tensors, full_head)
    return {
        **usual_sizes(file, "gemma4_text", intermediate_size=widths[0], kv_heads=window_kv_heads),
        **_experts(file),
        **_embeddings_of_layers(file),
        "head_dim": window_head,
        "per_layer_config": heads,
        "layer_types": layer_types,
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": {"sliding_attention": window_rope, "full_attention": full_rope},
        "attention_bias": file.has_qkv_biases,
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _head_size(file: Described, end: str) -> int:
    size = file.keys.size(f"attention.key_length{end}")
    for key in ("attention.value_length", "rope.dimension_count"):
        file.keys.expect(key + end, size)
    return size


def _experts(file: Described) -> ModelSettings:
    if not file.any_layer_has("ffn_gate_inp.weight"):
        file.keys.ignore("expert_")
        return {}
    experts = file.keys.count("expert_count")
    return {
        "enable_moe_block": True,
        "num_experts": experts,
        "top_k_experts": file.keys.size("expert_used_count", most=experts),
        "moe_intermediate_size": expert_width(file),
    }


def _embeddings_of_layers(file: Described) -> ModelSettings:
    width = file.keys.size("embedding_length_per_layer_input", 0, least=0)
    rows = FileBlock(file.tensors).tensor("per_layer_token_embd.weight").shape[0] if width else 0
    return {"hidden_size_per_layer_input": width, "vocab_size_per_layer_input": rows}


def _source(wanted: Wanted) -> Source:
    if wanted.attribute in _VECTORS:
        return wanted.block.rows(_VECTORS[wanted.attribute], *wanted.shape)
    return usual_source(wanted)


def _is_spare(settings: ModelSettings, name: str) -> bool:
    """Checkpoints have keys and values for the layers that use another's. An assistant's clusters only save time."""
    own = re.fullmatch(r"blk\.(\d+)\.attn_(k|v|k_norm)\.(weight|bias)", name)
    first_shared = settings["num_hidden_layers"] - settings["num_kv_shared_layers"]
    return int(own[1]) >= first_shared if own else name.startswith("masked_embd_")


def _assistant(file: Described) -> ModelSettings:
    return _settings(file) | {
        "num_kv_shared_layers": file.layers,
        "backbone_hidden_size": file.keys.size("embedding_length_out"),
    }


def _as_an_assistant(text: ModelSettings) -> ModelSettings:
    own = {name: text[name] for name in ("backbone_hidden_size", "tie_word_embeddings")}
    return {"model_type": "gemma4_assistant", "text_config": text, **own}


ARCHITECTURES = {
    "gemma4": Architecture(_settings, _source, _STEMS, is_spare=_is_spare),
    "gemma4-assistant": Architecture(
        _assistant, _source, _STEMS, is_spare=_is_spare, whole_config=_as_an_assistant, only_drafts=True
    ),
}
