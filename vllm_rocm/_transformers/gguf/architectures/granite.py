"""Granite is stored as Llama is, with its four multipliers."""

from vllm_rocm._transformers.gguf.architectures import llama
from vllm_rocm._transformers.gguf.usual import Architecture, Described, ModelSettings, softmax_experts, usual_settings


def _settings(file: Described) -> ModelSettings:
    keys = file.keys
    keys.expect("rope.scaling.finetuned", True)  # Here, false means that the model has no RoPE.
    if keys.count("expert_count", 0, least=0):
        settings = usual_settings(file, "granitemoe") | softmax_experts(file, "num_local_experts")
        settings["attention_bias"] = file.has_qkv_biases
    else:
        # Granite 4's models that have neither recurrent layers nor experts still have the keys of those.
        keys.ignore("ssm.", "expert_shared_feed_forward_length")
        settings = usual_settings(file, "granite") | llama.biases(file)
    return settings | {
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "attention_multiplier": keys.number("attention.scale", 0) or settings["head_dim"] ** -0.5,
        "logits_scaling": keys.positive("logit_scale"),
    }


_GRANITE = Architecture(_settings, llama.source, {"block_sparse_moe.router": "ffn_gate_inp"})
ARCHITECTURES = {"granite": _GRANITE, "granitemoe": _GRANITE}
