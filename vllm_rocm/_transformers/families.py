"""The model families that the fused decoder knows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_rocm._decode.mlp import Selection


@dataclass(frozen=True)
class Family:
    """How a family's layer differs from Llama's. The names are those of its modules."""

    folder: str  # In transformers.models.
    body: str = "model"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None
    norms_q_and_k: bool = False  # Unless a layer's `use_qk_norm` is false.
    interleaved_rope: bool = False
    rope_by_layer_type: bool = False
    window_in_every_layer: bool = False
    window_by_layer_type: bool = False
    softcaps_scores: bool = False
    softcaps_logits: bool = False
    has_sinks: bool = False
    repeats_angles: bool = True  # Its rotary module gives each angle twice, once for each member of a pair.
    selection: Callable[[Any], Selection] | None = None  # From the router, in the layers that have experts.
    router: str = "gate"
    router_has_bias: bool = False
    shared_expert: str | None = None
    shared_expert_gate: str | None = None
    gates_attention: bool = False
    has_latent_attention: bool = False
    rope_has_three_axes: bool = False


def _softmax(router: Any) -> Selection:
    return Selection(None, router.top_k)


def _qwens_softmax(router: Any) -> Selection:
    return Selection(None, router.top_k, renormalize=bool(router.norm_topk_prob))


def _grouped_sigmoid(router: Any) -> Selection:
    groups = router.num_group, router.topk_group
    bias = router.e_score_correction_bias
    return Selection(
        bias, router.top_k, True, bool(router.norm_topk_prob), *groups, float(router.routed_scaling_factor)
    )


_GEMMA: dict[str, Any] = {
    "before_mlp": "pre_feedforward_layernorm",
    "after_attention": "post_attention_layernorm",
    "after_mlp": "post_feedforward_layernorm",
    "window_by_layer_type": True,
}
_GEMMA3: dict[str, Any] = {**_GEMMA, "norms_q_and_k": True, "rope_by_layer_type": True}
_MERGED_MLP: dict[str, Any] = {"gate_up": ("gate_up_proj",), "activation": "activation_fn"}
_GLM: dict[str, Any] = {**_MERGED_MLP, "interleaved_rope": True}
_HYBRID: dict[str, Any] = {"norms_q_and_k": True, "gates_attention": True}
_GATED_SHARED: dict[str, Any] = {"shared_expert": "shared_expert", "shared_expert_gate": "shared_expert_gate"}
_QWEN3_5: dict[str, Any] = {**_HYBRID, "rope_has_three_axes": True}
_QWEN3_5_MOE: dict[str, Any] = {**_QWEN3_5, **_GATED_SHARED, "selection": _softmax}

FAMILIES = {
    "llama": Family("llama"),
    "mistral": Family("mistral", window_in_every_layer=True),
    "ministral": Family("ministral", window_by_layer_type=True),
    "qwen2": Family("qwen2", window_by_layer_type=True),
    "qwen3": Family("qwen3", window_by_layer_type=True, norms_q_and_k=True),
    "gemma2": Family("gemma2", **_GEMMA, softcaps_scores=True, softcaps_logits=True),
    "gemma3_text": Family("gemma3", **_GEMMA3, softcaps_logits=True),
    "gemma3": Family("gemma3", **_GEMMA3, body="model.language_model"),
    "phi3": Family("phi3", **_MERGED_MLP, qkv=("qkv_proj",), window_in_every_layer=True),
    "glm": Family("glm", **_GLM),
    "glm4": Family("glm4", **_GLM, after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
    "mixtral": Family("mixtral", window_in_every_layer=True, selection=_softmax),
    "qwen3_moe": Family("qwen3_moe", window_in_every_layer=True, norms_q_and_k=True, selection=_qwens_softmax),
    "glm4_moe": Family("glm4_moe", norms_q_and_k=True, selection=_grouped_sigmoid, shared_expert="shared_experts"),
    "qwen3_next": Family("qwen3_next", **_HYBRID, **_GATED_SHARED, selection=_qwens_softmax),
    "qwen3_5_text": Family("qwen3_5", **_QWEN3_5),
    "qwen3_5": Family("qwen3_5", **_QWEN3_5, body="model.language_model"),
    "qwen3_5_moe_text": Family("qwen3_5_moe", **_QWEN3_5_MOE),
    "qwen3_5_moe": Family("qwen3_5_moe", **_QWEN3_5_MOE, body="model.language_model"),
    "deepseek_v3": Family(
        "deepseek_v3", has_latent_attention=True, selection=_grouped_sigmoid, shared_expert="shared_experts"
    ),
    "gpt_oss": Family(
        "gpt_oss",
        window_by_layer_type=True,
        has_sinks=True,
        repeats_angles=False,
        selection=_softmax,
        router="router",
        router_has_bias=True,
    ),
}


def rope_layer_types(family: Family, config: Any) -> list[str | None]:
    """One entry for each of the model's rotations."""
    return sorted(set(config.layer_types)) if family.rope_by_layer_type else [None]
