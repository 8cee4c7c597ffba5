"""Phi-3 and Phi-4. As in the model, q, k and v are one tensor, and so are the gate and up."""

from vllm_rocm._transformers.gguf.usual import Architecture, Described, ModelSettings, usual_settings


def _settings(file: Described) -> ModelSettings:
    settings = usual_settings(file, "phi3", has_partial_rope=True)
    original = file.keys.size("rope.scaling.original_context_length", 0, least=0)
    return settings | {
        "original_max_position_embeddings": original or settings["max_position_embeddings"],
        "sliding_window": file.keys.size("attention.sliding_window", 0, least=0) or None,
    }


ARCHITECTURES = {"phi3": Architecture(_settings, stems={"self_attn.qkv_proj": "attn_qkv"})}
