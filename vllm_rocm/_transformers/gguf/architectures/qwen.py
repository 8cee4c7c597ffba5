"""Qwen2, Qwen3 and Qwen3-MoE, whose tensors the converter leaves as they are."""

from vllm_rocm._transformers.gguf.usual import (
    Architecture,
    Described,
    ModelSettings,
    expert_width,
    softmax_experts,
    usual_settings,
)


def _qwen2(file: Described) -> ModelSettings:
    return usual_settings(file, "qwen2")


def _qwen3(file: Described) -> ModelSettings:
    return usual_settings(file, "qwen3") | {"attention_bias": file.has_qkv_biases}


def _qwen3_moe(file: Described) -> ModelSettings:
    dense = [index for index in range(file.layers) if f"blk.{index}.ffn_down.weight" in file.tensors]
    last_sparse = max(set(range(file.layers)) - set(dense), default=0)
    return {
        **usual_settings(file, "qwen3_moe"),
        **softmax_experts(file, "num_experts"),
        "moe_intermediate_size": expert_width(file._replace(layers=last_sparse + 1)),
        "mlp_only_layers": dense,
        "norm_topk_prob": True,
        "attention_bias": file.has_qkv_biases,
    }


ARCHITECTURES = {"qwen2": Architecture(_qwen2), "qwen3": Architecture(_qwen3), "qwen3moe": Architecture(_qwen3_moe)}
