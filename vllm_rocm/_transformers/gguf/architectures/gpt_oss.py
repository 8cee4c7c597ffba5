"""gpt-oss. The model has each row of its experts' gate next to that of up, and the file has them apart."""

import torch

from vllm_rocm._transformers.gguf.sources import Computed, Source, swapped
from vllm_rocm._transformers.gguf.usual import (
    Architecture,
    Described,
    ModelSettings,
    Wanted,
    expert_counts,
    expert_width,
    usual_settings,
    usual_source,
    windowed_layers,
)

_STEMS = {"post_attention_layernorm": "post_attention_norm", "mlp.router": "ffn_gate_inp", "self_attn": "attn_sinks"}


def _settings(file: Described) -> ModelSettings:
    settings = usual_settings(file, "gpt_oss")
    rope = settings["rope_parameters"]
    file.keys.expect("rope.freq_base_swa", rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        rope["truncate"] = file.keys.flag("rope.scaling.yarn_truncate", False)  # Older files lack the key.
    return {
        **settings,
        **expert_counts(file, "num_local_experts"),
        "intermediate_size": expert_width(file),
        "sliding_window": file.keys.size("attention.sliding_window"),
        "layer_types": windowed_layers(file, 2),
    }


def _source(wanted: Wanted) -> Source:
    if wanted.attribute == "down_proj_bias":
        return wanted.rows("ffn_down_exps", *wanted.shape)
    if not wanted.attribute.startswith("gate_up_proj"):
        return usual_source(wanted)
    experts, rows, *hidden = wanted.shape
    gate, up = (wanted.rows(f"ffn_{name}_exps", experts, rows // 2, *hidden) for name in ("gate", "up"))
    if wanted.attribute == "gate_up_proj_bias":
        return Computed(lambda *halves: torch.stack(halves, -1), (gate, up))
    return (gate + up).picked(swapped(2, experts * rows // 2))


ARCHITECTURES = {"gpt-oss": Architecture(_settings, _source, _STEMS)}
