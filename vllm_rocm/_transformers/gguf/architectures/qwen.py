"""Qwen2, Qwen3, Qwen3-MoE and their VL models, whose tensors the converter leaves as they are."""

from collections.abc import Callable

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


def _without_images(settings: Callable[[Described], ModelSettings]) -> Architecture:
    """A token of text has one position on all three axes, so a VL model's RoPE is then the plain one."""

    def of_the_text_model(file: Described) -> ModelSettings:
        file.keys.ignore("rope.dimension_sections", "n_deepstack_layers")
        return settings(file)

    return Architecture(of_the_text_model)


ARCHITECTURES = {
    "qwen2": Architecture(_qwen2),
    "qwen3": Architecture(_qwen3),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen2vl": _without_images(_qwen2),
    "qwen3vl": _without_images(_qwen3),
    "qwen3vlmoe": _without_images(_qwen3_moe),
}
