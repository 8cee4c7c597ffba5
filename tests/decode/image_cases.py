"""A tiny model of each family that takes images, and a prompt with two pictures for it."""

import torch
import transformers

from tests.decode.cases import CASES, GEMMA4, GEMMA4_SMALL, GROWING_Q, MIXED
from tests.models import EXTRAS, SIZES, with_lively_weights

IMAGE = 95
VIDEO = 94
MARKS = {"image_token_id": IMAGE, "video_token_id": VIDEO}

_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "patch_size": 2}
_LAYERED = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_GEMMA4 = _LAYERED | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 8}
_SEEING = EXTRAS["Gemma4Text"] | GEMMA4 | {"use_bidirectional_attention": "vision"}
_QWEN2 = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 100.0}}
_QWEN3 = {"rope_parameters": {"rope_type": "default", "mrope_section": [12, 10, 10], "rope_theta": 100.0}}
_DEEP = _QWEN | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}

# The family, and the settings of its text model, of its encoder and of the whole.
IMAGE_CASES = {
    "gemma4": ("Gemma4", _SEEING | CASES["gemma4_text"][1] | {"sliding_window": 4}, _GEMMA4, MARKS),
    "gemma4 small": ("Gemma4", EXTRAS["Gemma4Text"] | GEMMA4 | GEMMA4_SMALL, _GEMMA4, MARKS),
    "gemma4_unified": (
        "Gemma4Unified",
        MIXED | {"use_bidirectional_attention": "vision", "global_head_dim": 128},
        {"patch_size": 2, "pooling_kernel_size": 1, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 8},
        MARKS,
    ),
    "mistral3": ("Mistral3", {"model_type": "mistral"}, _LAYERED | {"head_dim": 16}, {"image_token_index": IMAGE}),
    "mistral3 ministral3": (
        "Mistral3",
        {"model_type": "ministral3", **GROWING_Q},
        _LAYERED | {"head_dim": 16},
        {"image_token_index": IMAGE},
    ),
    "muse_glimmer": (
        "MuseGlimmer",
        MIXED | {"layer_rope_theta": [100.0, 0], "final_logit_softcapping": 2.0, "post_norm_eps": 0.3},
        _LAYERED | {"pos_emb_height": 4, "pos_emb_width": 4},
        MARKS | {"out_hidden_size": 128, "projector_hidden_size": 32},
    ),
    "qwen2_vl": (
        "Qwen2VL",
        _QWEN2,
        {"depth": 1, "num_heads": 2, "embed_dim": 32, "hidden_size": 128, "patch_size": 2},
        MARKS,
    ),
    "qwen2_5_vl": ("Qwen2_5_VL", _QWEN2 | MIXED | {"use_sliding_window": True}, _QWEN, MARKS),
    "qwen3_vl": ("Qwen3VL", _QWEN3, _DEEP, MARKS),
    **{
        case: (family, EXTRAS[f"{family}Text"], _QWEN | {"num_position_embeddings": 16}, MARKS)
        for case, family in (("qwen4", "Qwen4"), ("qwen4_moe", "Qwen4Moe"), ("qwen4_exp", "Qwen4Exp"))
    },
    "qwen3_vl_moe": ("Qwen3VLMoe", _QWEN3 | EXTRAS["Qwen3Moe"] | {"mlp_only_layers": [1]}, _DEEP, MARKS),
}


def image_model(case, device, **changes):
    family, text, tower, whole = IMAGE_CASES[case]
    config = getattr(transformers, f"{family}Config")(text_config=SIZES | text | changes, vision_config=tower, **whole)
    model = with_lively_weights(transformers.AutoModelForImageTextToText.from_config(config))
    for name, parameter in model.named_parameters():
        if "language_model" not in name and "lm_head" not in name and parameter.dim() > 1:
            parameter.data.normal_(std=parameter[0].numel() ** -0.5)  # The images then matter as much as the text.
    model.generation_config.eos_token_id = None
    return model.to(device, torch.float16).eval().requires_grad_(False)


def image_prompt(case, device):
    """Two sequences, of which the second is padded. Each has a picture of six tokens."""
    ids = torch.tensor([[5, 6, 7, *[IMAGE] * 6, 8, 9], [0, 0, 10, 11, *[IMAGE] * 6, 12]])
    inputs = {"attention_mask": (ids > 0).long(), "mm_token_type_ids": (ids == IMAGE).int()}
    if case.startswith("gemma4"):
        side = IMAGE_CASES[case][2]["pooling_kernel_size"]
        places = torch.cartesian_prod(torch.arange(2 * side), torch.arange(3 * side))
        inputs |= {"pixel_values": torch.rand(2, len(places), 12), "image_position_ids": places.expand(2, -1, -1)}
    elif case.startswith("mistral3"):
        inputs |= {"pixel_values": torch.randn(2, 3, 8, 12), "image_sizes": torch.tensor([[8, 12]] * 2)}
    else:
        inputs |= {"pixel_values": torch.randn(48, 24), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)}
    if case.startswith(("mistral3", "muse")):
        del inputs["mm_token_type_ids"]
    return ids.to(device), {name: each.to(device) for name, each in inputs.items()}
