"""DeepSeek-V3, and the models that share its layers, such as GLM-4.7-Flash.

Newer files hold `kv_b_proj` as two tensors.
"""

import torch
from torch import Tensor

from vllm_rocm._transformers.gguf.rope import rope_parameters
from vllm_rocm._transformers.gguf.sources import Computed, Source
from vllm_rocm._transformers.gguf.usual import (
    SIGMOID_GATING,
    Architecture,
    Described,
    ModelSettings,
    Wanted,
    expert_counts,
    usual_sizes,
    usual_source,
)

_STEMS = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
}


def sigmoid_experts(file: Described) -> ModelSettings:
    keys = file.keys
    dense_layers = keys.count("leading_dense_block_count", 0, least=0)
    if dense_layers >= file.layers:
        keys.ignore("expert_")
        return {"first_k_dense_replace": dense_layers}
    if not file.any_layer_has("exp_probs_b.bias"):
        raise ValueError(
            "it has no tensor exp_probs_b.bias, so it chooses experts as DeepSeek-V2, which is unsupported"
        )
    keys.expect("expert_gating_func", SIGMOID_GATING)
    keys.ignore("expert_shared_feed_forward_length")
    counts = expert_counts(file, "n_routed_experts")
    groups = keys.count("expert_group_count", 1, least=0) or 1
    if counts["n_routed_experts"] % groups:
        raise ValueError(f"its {counts['n_routed_experts']} experts don't divide into {groups} groups")
    return counts | {
        "first_k_dense_replace": dense_layers,
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "n_shared_experts": keys.count("expert_shared_count", least=0),
        "n_group": groups,
        "topk_group": keys.size("expert_group_used_count", groups, least=0, most=groups) or groups,
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
    }


def _settings(file: Described) -> ModelSettings:
    keys = file.keys
    settings = usual_sizes(file, "deepseek_v3")
    rotated = keys.size("rope.dimension_count")
    rope = rope_parameters(keys, file.tensors, rotated)
    if rope["rope_type"] == "yarn" and (tenth := keys.number("rope.scaling.yarn_log_multiplier", 0)):
        # The file has only the second of these. They are equal in every published model.
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * tenth, 6)
    # Where these two have a twin, they give the sizes of a latent.
    key_size, value_size = (
        keys.size(f"attention.{name}_length_mla", keys.size(f"attention.{name}_length")) for name in ("key", "value")
    )
    return {
        **settings,
        **sigmoid_experts(file),
        "num_key_value_heads": settings["num_attention_heads"],
        "q_lora_rank": keys.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_size - rotated,
        "v_head_dim": value_size,
        "rope_parameters": rope,
        "attention_bias": file.any_layer_has("attn_output.bias"),
    }


def _source(wanted: Wanted) -> Source:
    if wanted.module != "self_attn.kv_b_proj" or "attn_kv_b.weight" in wanted.block:
        return usual_source(wanted)
    config = wanted.config
    heads = config.num_attention_heads
    latent = config.kv_lora_rank

    # The keys' half is transposed, so its blocks run along the model's columns and can't stay packed.
    def joined(keys: Tensor, values: Tensor) -> Tensor:
        return torch.cat([keys.view(heads, latent, -1).mT, values.view(heads, -1, latent)], 1)

    keys = wanted.rows("attn_k_b", heads, latent, config.qk_nope_head_dim)
    return Computed(joined, (keys, wanted.rows("attn_v_b", heads, config.v_head_dim, latent)))


ARCHITECTURES = {"deepseek2": Architecture(_settings, _source, _STEMS, may_have_mtp=True)}
