"""A tiny model of each family that the fused decoder knows, with the options that change its maths."""

from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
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
}


def with_random_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    return model


def dequantized(model, stock):
    for name, weight in quantized_weights(model).items():
        Slot.named(stock, name).install_dense(weight.dequantize().to(stock.dtype))
    return stock
