"""A tiny model of each family that llama.cpp converts, with options that a GGUF file can hold."""

import copy

import torch

from tests.decode.cases import with_random_biases
from tests.models import tiny
from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.gguf.loading import load_gguf
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

# The K types need rows of 256. Some converters take a head to be its share of the hidden size.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05, "rms_norm_eps": 1e-5}
_EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 2}
_DELTANET = {"linear_num_value_heads": 6, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_HYBRID_EXPERTS = _DELTANET | _EXPERTS | {"shared_expert_intermediate_size": 256}
_GROUPS = _EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
_LONG = {"max_position_embeddings": 2048}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1 + index / 8 for index in range(24)],
    "long_factor": [2.0 + index for index in range(24)],
    "partial_rotary_factor": 0.75,
}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_GEMMA = {"query_pre_attn_scalar": 64, "sliding_window": 5, "final_logit_softcapping": 3.0}
_LATENT = _GROUPS | {"kv_lora_rank": 256, "scoring_func": "sigmoid", "rms_norm_eps": 1e-6}
# As in the popular files, layers that share an input differ in type.
_MIX = {
    "attn_q": "Q4_K",
    "attn_k": "Q5_K",
    "attn_v": "Q6_K",
    "ffn_gate": "IQ4_XS",
    "ffn_up": "Q5_K",
    "ffn_down": "Q5_1",
}


def _llama3(original):
    rope = _LLAMA3 | {"original_max_position_embeddings": original}
    return "Llama", {"rope_parameters": rope, "max_position_embeddings": 131072, "tie_word_embeddings": True}


CASES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": _llama3(8192),
    "llama with other factors": _llama3(64),
    "mistral": ("Mistral", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("Mixtral", {"num_local_experts": 3}),
    "granite": ("Granite", {}),
    "granitemoe": ("GraniteMoe", {"num_local_experts": 3, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2", {"rope_parameters": _YARN, **_LONG}),
    "qwen3": ("Qwen3", {"head_dim": 128}),
    "qwen3_moe": ("Qwen3Moe", _EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3_text": ("Gemma3Text", _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPE}),
    "phi3": ("Phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 512, **_LONG}),
    "glm": ("Glm", {}),
    "glm4": ("Glm4", {}),
    "glm4_moe": ("Glm4Moe", _GROUPS | {"use_qk_norm": True, "attention_bias": True}),
    "gpt_oss": ("GptOss", {"num_local_experts": 3}),
    "qwen3_next": ("Qwen3Next", _HYBRID_EXPERTS),
    "qwen3_5_text": ("Qwen3_5Text", _DELTANET),
    "qwen3_5_moe_text": ("Qwen3_5MoeText", _HYBRID_EXPERTS),
    "deepseek_v3": (
        "DeepseekV3",
        _LATENT | _LONG | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
}


def source_model(case, **more):
    family, changes = CASES[case]
    model = tiny(family, torch.float32, **copy.deepcopy(SIZES | changes | more))
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate.weight", "router.weight", "e_score_correction_bias")):
            tensor.normal_(std=0.2)
    return with_random_biases(model)


def with_mtp(case, **more):
    """A model whose last layer stands for the MTP layer, and that layer's other tensors under DeepSeek's names."""
    layers = {"layer_types": ["linear_attention", "full_attention", "full_attention"]} if "qwen" in case else {}
    model = source_model(case, num_hidden_layers=3, **layers, **more)
    extras = {name: torch.randn(256) for name in ("enorm", "hnorm", "shared_head.norm")}
    extras["eh_proj"] = 0.05 * torch.randn(256, 512)
    return model, {f"model.layers.2.{name}.weight": tensor for name, tensor in extras.items()}


def qwens_mtp_name(key):
    names = {
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head.norm": "norm",
    }
    stem = key.removeprefix("model.layers.2.").removesuffix(".weight")
    return f"mtp.{names[stem]}.weight" if stem in names else key.replace("model.layers.2.", "mtp.layers.0.")


def logits_of(model, ids=None):
    ids = torch.arange(3, 93, 5)[None] if ids is None else ids
    with torch.no_grad():
        return model(ids.to(model.device)).logits[0].float().cpu()


def assert_close_logits(model, source, tolerance=1e-4):
    exact = logits_of(source)
    assert (logits_of(model) - exact).norm() <= tolerance * exact.norm()


def mixed(name):
    return _MIX.get(name.split(".")[-2].removesuffix("_exps"), "Q8_0")


def unpacked(path, dtype=torch.float32, device="cpu"):
    """A stock model with `gguf.dequantize`'s values."""
    return load_gguf(GgufFile(path), dtype, torch.device(device), dense=True)


def assert_same_values(model, path):
    dense = unpacked(path)
    assert quantized_weights(model)
    for name, weight in quantized_weights(model).items():
        assert torch.equal(weight.dequantize().cpu(), Slot.named(dense, name).matrix()), name
