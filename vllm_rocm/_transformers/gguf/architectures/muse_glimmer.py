"""Muse Glimmer. Its q and k are stored as Llama's are, and the norms of its layers hold 1 + weight.

Its norms of q and k have no weights. The converter makes up two, of which q's holds the model's factor for q.
"""

from vllm_rocm._transformers.gguf.architectures import gemma, llama
from vllm_rocm._transformers.gguf.reading import small_vector
from vllm_rocm._transformers.gguf.sources import FileBlock, Source, less_one
from vllm_rocm._transformers.gguf.usual import (
    Architecture,
    Described,
    ModelSettings,
    Wanted,
    usual_settings,
    windowed_layers,
)

_STEMS = gemma.STEMS | {"self_attn.gate_proj": "attn_gate"}
_MADE_UP = ("attn_q_norm.weight", "attn_k_norm.weight")


def _settings(file: Described) -> ModelSettings:
    keys = file.keys
    settings = usual_settings(file, "muse_glimmer_text")
    theta = settings["rope_parameters"]["rope_theta"]
    keys.expect("rope.freq_base_swa", theta)
    layer_types = windowed_layers(file, 4)
    q_factor, k_factor = (_factor(file, name, settings["head_dim"]) for name in _MADE_UP)
    return settings | {
        "layer_types": layer_types,
        "layer_rope_theta": [theta if kind == "sliding_attention" else 0 for kind in layer_types],
        "sliding_window": keys.size("attention.sliding_window"),
        "attention_bias": file.has_qkv_biases,
        "qk_scale_factor": q_factor * k_factor,
        "output_multiplier": keys.positive("logit_scale"),
        "final_logit_softcapping": keys.positive("final_logit_softcapping"),
    }


def _factor(file: Described, name: str, head: int) -> float:
    blocks = (FileBlock(file.tensors, f"blk.{index}.") for index in range(file.layers))
    first, *others = {value for block in blocks for value in small_vector(block, name, head)}
    if others:
        raise ValueError(f"its tensors {name} hold more than one value, which is unsupported")
    return first


def _source(wanted: Wanted) -> Source:
    rows = llama.source(wanted)
    return less_one(rows) if wanted.module.endswith("layernorm") else rows


def _with_a_tower(text: ModelSettings) -> ModelSettings:
    """transformers has no class for the text model alone."""
    tower = {"num_hidden_layers": 1}
    tied = text["tie_word_embeddings"]
    return {"model_type": "muse_glimmer", "text_config": text, "vision_config": tower, "tie_word_embeddings": tied}


ARCHITECTURES = {
    "muse-glimmer": Architecture(
        _settings,
        _source,
        _STEMS,
        is_spare=lambda _, name: name.endswith(_MADE_UP),
        whole_config=_with_a_tower,
        towers=("model.vision_tower", "model.vision_adapter", "model.vision_projection"),
    )
}
