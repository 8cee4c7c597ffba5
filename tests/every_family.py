"""A small random model of any architecture in transformers."""

import contextlib
import itertools
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

_WIDTH = 64
# By the names that configs give them. Every expert is chosen, so that rounding can't change the choice.
_SIZES = {
    _WIDTH: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_dim out_hidden_size projection_dim "
    "word_embed_proj_dim hidden_dim text_hidden_size output_dim vision_output_dim projector_input_dim "
    "projector_output_dim lru_width attention_hidden_size embedding_size",
    192: "moe_intermediate_size expert_ffn_hidden_size "
    "intermediate_size ffn_dim n_inner d_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp "
    "dense_intermediate_size shared_intermediate_size mlp_dim projector_hidden_size",
    32: "shared_expert_intermediate_size moe_shared_expert_intermediate_size head_dim d_kv "
    "q_lora_rank kv_lora_rank o_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim "
    "index_head_dim global_head_dim hidden_size_per_layer_input kv_channels mamba_head_dim swa_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size "
    "chunk_size",
    4: "mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_experts_per_tok top_k_experts moe_topk moe_k moe_top_k linear_num_key_heads linear_num_value_heads "
    "index_n_heads zero_expert_num num_experts_per_token linear_num_heads",
    1: "num_expert_group n_group topk_group n_groups mamba_n_groups first_k_dense_replace o_groups depth",
    0: "num_kv_shared_layers",
    128: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
# What some families need beyond those, by the start of their names.
_OWN_SETTINGS = {
    "Dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "Dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "Dots1": {"n_shared_experts": 1},
    "Gemma4": {
        "per_layer_config": {},
        "enable_moe_block": True,
        "num_experts": 2,
        "top_k_experts": 2,
        "moe_intermediate_size": 192,
    },
    "Glm5Next": {"qk_rope_head_dim": 0, "qk_head_dim": 16, "head_dim": 0},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Qwen4Exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [1],
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 4,
        "eos_token_id": 8,
    },
    "Reformer": {"is_decoder": True, "axial_pos_embds": False},
    "Step3p7": {"sliding_window": 8},
    "XLNet": {"d_head": 32},
    "Zamba2": {"mamba_headdim": 16, "hybrid_layer_ids": [1], "layers_block_type": ["linear_attention", "hybrid"]},
    "Zaya": {"num_experts_per_tok": 1},
}
# Each is tried in turn. Some configs leave these sizes unset, or derive one from another.
_UNSET = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts num_experts n_group topk_group"
_CHANGES = [
    {},
    {name: _SMALL[name] for name in _UNSET.split()},
    {name: _SMALL[name] for name in _UNSET.split()} | {"head_dim": 16, "qk_head_dim": 32},
    {"mrope_section": [8, 4, 4], "head_dim": 32},
    {"mrope_section": [4, 2, 2], "head_dim": 32},
    {"mamba_d_head": 32, "mamba_d_ssm": 128, "num_heads": 4},
]
_MAX_PARAMETERS = 30_000_000


def architectures():
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted({name for table in tables for name in table.values() if isinstance(name, str)})


def logits_of(model):
    ids = torch.arange(3, 15, device=model.device)[None]
    decoder_inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **decoder_inputs).logits.float()


def small_model(architecture):
    """In fp32. None if it can't be made small by setting the usual sizes, or needs more than text to run."""
    kind = getattr(transformers, architecture)
    own = next((settings for start, settings in _OWN_SETTINGS.items() if architecture.startswith(start)), {})
    for layers, changes in itertools.product((2, 4, 6), _CHANGES):
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = kind.config_class.from_dict(_shrunk(kind.config_class().to_dict(), layers, changes | own))
            with torch.device("meta"):
                if kind._from_config(config).num_parameters() > _MAX_PARAMETERS:
                    continue
            model = kind._from_config(config, dtype=torch.float32).eval().requires_grad_(False)
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)  # Some start at zero, which would hide their layer.
            if logits_of(model).isfinite().all():
                return model
    return None


def _shrunk(settings, layers, changes):
    depth = next((settings[name] for name in _DEPTHS if isinstance(settings.get(name), int)), None)
    small = {}
    for name, value in settings.items():
        if name in changes:
            value = changes[name]
        elif isinstance(value, dict):
            value = _shrunk(value, layers, changes)
        elif name in _DEPTHS and isinstance(value, int):
            value = min(value, layers)
        elif name in _SMALL and type(value) is int:
            value = _SMALL[name]
        elif str(name).endswith(("token_id", "token_index")) and isinstance(value, int) and value >= 100:
            value = 100 + value % 28
        elif isinstance(value, list) and len(value) == depth > layers:
            value = [_SMALL.get(name, each) for each in value[: layers - 1] + value[-1:]]
        small[name] = value
    if "rope_type" in settings and "mrope_section" in changes:
        small["mrope_section"] = changes["mrope_section"]
    return small
