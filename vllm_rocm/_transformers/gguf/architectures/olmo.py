"""OLMo 3, which llama.cpp stores as OLMo 2 with a window. Without one, it computes what OLMo 2 does."""

from vllm_rocm._transformers.gguf.usual import Architecture, Described, ModelSettings, usual_settings, window_and_rope

_STEMS = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}


def _settings(file: Described) -> ModelSettings:
    settings = usual_settings(file, "olmo3")
    settings["attention_bias"] = file.has_qkv_biases
    return settings | window_and_rope(file, settings, 4, settings["rope_parameters"]["rope_theta"])


ARCHITECTURES = {"olmo2": Architecture(_settings, stems=_STEMS)}
