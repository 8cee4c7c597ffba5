"""A tiny model of each family that llama.cpp converts, with options that a GGUF file can hold."""

import copy

import torch
import transformers

from tests import models
from tests.decode.cases import GEMMA4, GEMMA4_SMALL, K_AS_V, with_random_biases
from tests.transformers.checkpoint import qwen4_models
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
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4_ROPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.375, "rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_GEMMA4 = GEMMA4 | {"rope_parameters": _GEMMA4_ROPE}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 256}
_GROWING_Q = {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.7, "mscale": 1.0, "mscale_all_dim": 0.5}
_MINISTRAL3 = {"rope_parameters": _YARN | _GROWING_Q, "max_position_embeddings": 64}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [16, 8, 8]}}
_FLASH_NEXT = qwen4_models.SETTINGS["Qwen4Exp"] | _HYBRID_EXPERTS | {"ple_conv_kernel_size": 3, "seed": 5}
_MUSE = {"qk_scale_factor": 2.5, "output_multiplier": 0.7, "final_logit_softcapping": 3.0, **_WINDOWS}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_QWENS_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 256, "deepstack_visual_indexes": [0]}
# For the families that the converter takes only with their tower.
_TOWERS = {
    "Qwen2_5_VL": _QWENS_TOWER,
    "Qwen3VL": _QWENS_TOWER,
    "Qwen3VLMoe": _QWENS_TOWER,
    "Mistral3": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16},
    "MuseGlimmer": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
    "Gemma4Unified": None,
}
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
    "glm4_moe_lite": ("Glm4MoeLite", _GROUPS | {"kv_lora_rank": 256, "first_k_dense_replace": 1}),
    "gemma4_text": ("Gemma4Text", _GEMMA4 | _GEMMA4_EXPERTS | K_AS_V | {"global_head_dim": 128}),
    "gemma4_text small": ("Gemma4Text", _GEMMA4 | GEMMA4_SMALL | {"hidden_size_per_layer_input": 64}),
    "gemma4_unified": ("Gemma4Unified", _WINDOWS | K_AS_V | {"global_head_dim": 128}),
    "ministral3": ("Ministral3", _MINISTRAL3),
    "mistral3": ("Mistral3", {"model_type": "mistral", "sliding_window": None}),
    "minimax_m2": ("MiniMaxM2", {"rotary_dim": 32, "num_experts_per_tok": 2, "scoring_func": "sigmoid"}),
    "muse_glimmer": ("MuseGlimmer", _MUSE),
    "olmo3": (
        "Olmo3",
        _LONG | {"num_hidden_layers": 4, "sliding_window": 5, "rope_scaling": _YARN | {"rope_theta": 5e5}},
    ),
    "qwen2_5_vl": ("Qwen2_5_VL", _MROPE),
    "qwen3_vl": ("Qwen3VL", _MROPE),
    "qwen3_vl_moe": ("Qwen3VLMoe", _MROPE | _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 512}),
    "qwen4_exp_text": ("Qwen4ExpText", _FLASH_NEXT),
    "smollm3": ("SmolLM3", {"num_hidden_layers": 4}),
}
# Where a file gives another model_type, which computes the same for a text.
LOADED_AS = {
    "mistral": "llama",
    "mistral3": "llama",
    "glm4_moe_lite": "deepseek_v3",
    "gemma4_unified": "gemma4_text",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}


def _built(family, settings):
    if family not in _TOWERS:
        return models.tiny(family, torch.float32, **settings)
    tied = settings.get("tie_word_embeddings", family == "Gemma4Unified")
    parts = {"text_config": models.SIZES | settings, "vision_config": _TOWERS[family], "tie_word_embeddings": tied}
    model = transformers.AutoModelForImageTextToText.from_config(getattr(transformers, f"{family}Config")(**parts))
    return models.with_lively_weights(model).eval().requires_grad_(False)


def assistant_model(clusters=0, **more):
    """Gemma 4's, for a model of the case gemma4_text."""
    own = {"hidden_size": 512, "vocab_size_per_layer_input": 0, "global_head_dim": 128, "final_logit_softcapping": None}
    text = copy.deepcopy(models.SIZES | SIZES | _GEMMA4 | _WINDOWS | K_AS_V | own | more)
    ordered = {"use_ordered_embeddings": clusters > 0, "num_centroids": clusters, "centroid_intermediate_top_k": 2}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=256, **ordered)
    return models.with_lively_weights(transformers.Gemma4AssistantForCausalLM(config)).eval().requires_grad_(False)


def assert_same_drafts(assistant, source):
    sizes = {"sliding_attention": (1, 2, 7, 64), "full_attention": (1, 1, 7, 128)}
    inputs = {
        "inputs_embeds": torch.randn(1, 1, 512),
        "position_ids": torch.tensor([[7]]),
        "shared_kv_states": {kind: (torch.randn(size), torch.randn(size)) for kind, size in sizes.items()},
    }
    ours, theirs = (each(**inputs) for each in (assistant, source))
    torch.testing.assert_close((ours.logits, ours.last_hidden_state), (theirs.logits, theirs.last_hidden_state))


def source_model(case, **more):
    family, changes = CASES[case]
    if case == "gemma4_text small" and "vocab_size" in more:
        more["vocab_size_per_layer_input"] = more["vocab_size"]
    model = _built(family, copy.deepcopy(SIZES | changes | more))
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate.weight", "router.weight", "e_score_correction_bias")):
            tensor.normal_(std=0.2)
        if name.endswith("ple.conv1d.weight"):
            tensor.normal_()
    return with_random_biases(model)


def with_mtp(case, **more):
    """A model whose last layer stands for the MTP layer, and that layer's other tensors under DeepSeek's names."""
    layers = {"layer_types": ["linear_attention", "full_attention", "full_attention"]} if "qwen" in case else {}
    model = source_model(case, num_hidden_layers=3, **layers, **more)
    extras = {name: torch.randn(256) for name in ("enorm", "hnorm", "shared_head.norm")}
    extras["eh_proj"] = 0.05 * torch.randn(256, 512)
    if case == "qwen4_exp_text":
        mixer = model.model.hyper_connection_mixer.state_dict().items()
        extras = {"enorm": extras["enorm"], "hnorm": torch.randn(1024)}
        extras |= {name: 0.05 * torch.randn(256, 256) for name in ("fc_embedding", "fc_hidden")}
        extras |= {f"hyper_connection_mixer.{key.removesuffix('.weight')}": torch.randn_like(t) for key, t in mixer}
    return model, {f"model.layers.2.{name}.weight": tensor for name, tensor in extras.items()}


def qwens_mtp_name(key):
    names = {
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head.norm": "norm",
    }
    stem = key.removeprefix("model.layers.2.").removesuffix(".weight")
    if key.startswith(("model.layers.2.fc_", "model.layers.2.hyper_connection_mixer")):
        return f"mtp.{stem}.weight"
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
