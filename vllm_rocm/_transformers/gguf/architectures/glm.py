"""GLM-4 in its two forms, and GLM-4.5, which has DeepSeek-V3's experts."""

from vllm_rocm._transformers.gguf.architectures.deepseek import sigmoid_experts
from vllm_rocm._transformers.gguf.usual import Architecture, Described, ModelSettings, usual_settings

_GLM4_STEMS = {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}


def _settings(file: Described, model_type: str) -> ModelSettings:
    return usual_settings(file, model_type, has_partial_rope=True) | {"attention_bias": file.has_qkv_biases}


def _glm4_moe(file: Described) -> ModelSettings:
    has_qk_norms = file.any_layer_has("attn_q_norm.weight")
    return _settings(file, "glm4_moe") | sigmoid_experts(file) | {"use_qk_norm": has_qk_norms}


ARCHITECTURES = {
    "chatglm": Architecture(lambda file: _settings(file, "glm")),
    "glm4": Architecture(lambda file: _settings(file, "glm4"), stems=_GLM4_STEMS),
    "glm4moe": Architecture(_glm4_moe, stems={"post_attention_layernorm": "post_attention_norm"}, may_have_mtp=True),
}
