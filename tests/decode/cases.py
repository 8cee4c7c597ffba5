"""A tiny model of each family that the fused decoder knows, with the options that change its maths."""

import torch

from vllm_rocm._transformers.layers.host_tables import host_tables
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
GEMMA4 = {"sliding_window": 6, "hidden_size_per_layer_input": 0, "global_head_dim": 128, "final_logit_softcapping": 3.0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 3, "moe_intermediate_size": 96}
GEMMA4_SMALL = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 4}
GROWING_Q = {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.7}, "max_position_embeddings": 16}
CASES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("Mistral", {"sliding_window": 9}),
    "ministral": ("Ministral", MIXED),
    "qwen2": ("Qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen3": ("Qwen3", {"head_dim": 128}),
    "gemma2": ("Gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **MIXED}),
    "gemma3_text": ("Gemma3Text", {"head_dim": 256, "final_logit_softcapping": 3.0, **MIXED}),
    "phi3": ("Phi3", {"hidden_size": 384, "head_dim": 96, "partial_rotary_factor": 0.75, "sliding_window": 9}),
    "glm": ("Glm", {}),
    "glm4": ("Glm4", {}),
    "mixtral": ("Mixtral", {"sliding_window": 9}),
    "qwen3_moe": ("Qwen3Moe", {"mlp_only_layers": [1]}),
    "glm4_moe": ("Glm4Moe", {"use_qk_norm": True, "routed_scaling_factor": 2.5, "attention_bias": True}),
    "granite": ("Granite", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "granitemoe": ("GraniteMoe", {"rms_norm_eps": 0.1}),
    "gpt_oss": ("GptOss", {}),
    "qwen3_next": ("Qwen3Next", {"head_dim": 256, "norm_topk_prob": False}),
    "qwen3_5_text": ("Qwen3_5Text", {}),
    "qwen3_5_moe_text": ("Qwen3_5MoeText", {}),
    "deepseek_v3": ("DeepseekV3", {"routed_scaling_factor": 2.5}),
    "glm4_moe_lite": ("Glm4MoeLite", {"routed_scaling_factor": 1.8, "v_head_dim": 48}),
    "gemma4_text": ("Gemma4Text", GEMMA4 | GEMMA4_EXPERTS | K_AS_V),
    "gemma4_text small": ("Gemma4Text", GEMMA4 | GEMMA4_SMALL | {"attention_bias": True}),
    "gemma4_unified_text": ("Gemma4UnifiedText", {"sliding_window": 6, **K_AS_V, "global_head_dim": 128}),
    "ministral3": ("Ministral3", {"sliding_window": 9, **GROWING_Q}),
    "minimax_m2": ("MiniMaxM2", {"partial_rotary_factor": 0.5}),
    "olmo3": ("Olmo3", {"attention_bias": True, "rope_scaling": _YARN, "max_position_embeddings": 16, **MIXED}),
    "qwen4_text": ("Qwen4Text", {"hc_count": 2, "output_gate_type": None, "attention_bias": True}),
    "qwen4_moe_text": ("Qwen4MoeText", {"norm_topk_prob": False, "indexer_compress_ratio": 2}),
    "qwen4_exp_text": ("Qwen4ExpText", {}),
    "smollm3": ("SmolLM3", {"no_rope_layers": [1, 0], "use_sliding_window": True, **MIXED}),
}


def with_random_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    return model


def dequantized(model, stock):
    for name, weight in quantized_weights(model).items():
        Slot.named(stock, name).install_dense(weight.dequantize().to(stock.dtype))
    for name, table in host_tables(model).items():
        stock.get_submodule(name).weight.copy_(table(torch.arange(table.num_embeddings)))
    return stock
