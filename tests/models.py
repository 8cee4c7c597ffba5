"""Tiny transformers models with random weights."""

import torch
import transformers

FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3Text"]


SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_DELTANET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_SHARED_EXPERT = {
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64,
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.05,
    "logits_scaling": 6.0,
}
# What some families need beyond SIZES. Every expert is chosen, so that rounding can't change the choice.
EXTRAS = {
    "GptOss": {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 5},
    "Granite": _MULTIPLIERS,
    "GraniteMoe": _MULTIPLIERS | {"num_local_experts": 2},
    "Mixtral": {"num_local_experts": 2},
    "Qwen3Moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 96},
    "Glm4Moe": {
        "n_routed_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 96,
        "first_k_dense_replace": 1,
    },
    "Qwen3Next": _DELTANET | _SHARED_EXPERT,
    "Qwen3_5Text": _DELTANET,
    "Qwen3_5MoeText": _DELTANET | _SHARED_EXPERT,
    "DeepseekV3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 96,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 96,
        "head_dim": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "Gemma4Text": {"layer_types": ["sliding_attention", "full_attention"], "vocab_size_per_layer_input": 96},
    "Gemma4UnifiedText": {"layer_types": ["sliding_attention", "full_attention"]},
    "MiniMaxM2": {"num_local_experts": 3, "num_experts_per_tok": 3},
}
END_TOKEN = 3
_QWEN4 = _DELTANET | {
    "hc_lowrank": 32,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
_NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "eos_token_id": END_TOKEN}
EXTRAS["Qwen4Text"] = _QWEN4
EXTRAS["Qwen4MoeText"] = _QWEN4 | _SHARED_EXPERT
EXTRAS["Qwen4ExpText"] = _QWEN4 | _SHARED_EXPERT | _NGRAMS
EXTRAS["Glm4MoeLite"] = {name: value for name, value in EXTRAS["DeepseekV3"].items() if name != "first_k_dense_replace"}


def with_lively_weights(model):
    """At their initial values, these would hide a mistake."""
    for name, tensor in model.state_dict().items():
        if "norm" in name or "sinks" in name or name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor += 0.3 * torch.randn_like(tensor)
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            tensor /= len(tensor) ** 0.5  # Nothing else scales its scores, and one key would take all the weight.
        if name.endswith("ple.conv1d.weight"):
            tensor.normal_(std=0.5)
        if name.endswith("A_log"):
            tensor.uniform_(-4, 0)  # A state would be gone within a token.
    return model


def tiny(family, dtype=torch.bfloat16, device="cpu", attn_implementation=None, **changes):
    config = getattr(transformers, f"{family}Config")(**SIZES | EXTRAS.get(family, {}) | changes)
    # Only eager attention applies Gemma 2's softcap.
    implementation = attn_implementation or ("eager" if family == "Gemma2" else None)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    if family.startswith("Qwen4"):
        model.generation_config.eos_token_id = None  # Only its n-grams need one.
    return with_lively_weights(model).to(device, dtype).eval().requires_grad_(False)


def multimodal(family, text=None, **changes):
    tower = {"hidden_size": 32, "intermediate_size": 32}
    towers = {
        "Gemma3": tower | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2},
        "Qwen3_5": tower | {"depth": 1, "num_heads": 2, "out_hidden_size": 128},
    }
    text = SIZES | EXTRAS.get(f"{family}Text", {}) | (text or {})
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=towers[family.removesuffix("Moe")], **changes
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16)
    return model.eval().requires_grad_(False)


def logits_in_pieces(model, ids, static=False, pieces=(3, 1, 4, 1, 1, 2), mask=None, decode=None):
    if static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=ids.shape[1] + 4)
    else:
        cache = transformers.DynamicCache(config=model.config)
    logits = []
    end = 0
    for piece in ids.split(pieces, 1):
        end += piece.shape[1]
        forward = decode if decode is not None and piece.shape[1] == 1 else model
        logits.append(forward(piece, past_key_values=cache, attention_mask=None if mask is None else mask[:, :end])[0])
    return torch.cat(logits, 1)


def error(logits, exact):
    return (logits.float() - exact).square().mean().sqrt()
