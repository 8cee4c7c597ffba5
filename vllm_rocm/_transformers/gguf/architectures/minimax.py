"""MiniMax-M2. It chooses its experts by a sigmoid and a bias, and renormalises their weights."""

from vllm_rocm._transformers.gguf.usual import (
    SIGMOID_GATING,
    Architecture,
    Described,
    ModelSettings,
    expert_counts,
    expert_width,
    usual_settings,
)


def _settings(file: Described) -> ModelSettings:
    file.keys.expect("expert_gating_func", SIGMOID_GATING)
    file.keys.expect("expert_weights_norm", True)
    return {
        **usual_settings(file, "minimax_m2", has_partial_rope=True),
        **expert_counts(file, "num_local_experts"),
        "intermediate_size": expert_width(file),
    }


ARCHITECTURES = {"minimax-m2": Architecture(_settings)}
