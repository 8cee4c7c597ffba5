"""Tiny transformers models with random weights."""

import torch
import transformers

FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3Text"]


def tiny(family, dtype=torch.bfloat16, device="cpu", attn_implementation=None, **changes):
    sizes = {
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
    config = getattr(transformers, f"{family}Config")(**sizes | changes)
    # Only eager attention applies Gemma 2's softcap.
    implementation = attn_implementation or ("eager" if family == "Gemma2" else None)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(device, dtype).eval().requires_grad_(False)


def error(logits, exact):
    return (logits.float() - exact).square().mean().sqrt()
