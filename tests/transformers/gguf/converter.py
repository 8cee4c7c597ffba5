"""Writes a model as llama.cpp's converter would. tests/writers/test_llama_cpp.py compares the two, tensor by tensor."""

import dataclasses
import math
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from transformers.convert_slow_tokenizer import bytes_to_unicode

ARCHITECTURES = {
    "mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "glm": "chatglm",
    "glm4_moe": "glm4moe", "gpt_oss": "gpt-oss", "qwen3_next": "qwen3next", "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe", "deepseek_v3": "deepseek2", "glm4_moe_lite": "deepseek2", "gemma4_text": "gemma4",
    "gemma4_unified": "gemma4", "gemma4_assistant": "gemma4-assistant", "ministral3": "mistral3",
    "minimax_m2": "minimax-m2", "muse_glimmer": "muse-glimmer", "olmo3": "olmo2", "qwen2_5_vl": "qwen2vl",
    "qwen3_vl": "qwen3vl", "qwen3_vl_moe": "qwen3vlmoe", "qwen4_exp_text": "qwen4exp",
}  # fmt: skip
# The gguf package lacks these architectures. Each has the names of another, and those of `_NEWER_NAMES`.
_NAMED_AS = {"gemma4-assistant": "gemma4", "muse-glimmer": "gemma3", "qwen4exp": "qwen35moe"}
_NEWER_NAMES = {
    r"^(pre|post)_projection": r"nextn.\1_projection",
    r"self_attn\.gate_proj": "attn_gate",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"^model\.hyper_connection_mixer\.(hc|input_mix_weight)": "output_hc",
    r"hyper_connection_mixer\.(hc|input_mix_weight)": "nextn.hc_head",
    r"(attn|ffn)_hyper_connection\.(?:hc|input_mix_weight|block)_([a-z]+)(_weight)?": r"hc_\1_\2",
    r"self_attn\.indexer\.([qk])_(?:layer)?": r"indexer.\1_",
    r".*ngram_embedding": "per_layer_token_embd",
    r"ple\.(key|value|norm_\w+|conv1d)(_proj)?": r"ple_\1",
}
_LEFT_OUT = re.compile("visual|vision|_projector|ngram_heads|layer_multipliers")
_PERMUTED = ("llama", "granite", "granitemoe", "mistral3", "smollm3", "muse-glimmer")
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling output_multiplier",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}
# From the modules' names to those in checkpoints, which the gguf package maps.
_STORED_NAMES = {
    "block_sparse_moe.router": "mlp.gate",
    "block_sparse_moe": "mlp",
    "e_score_correction_bias": "e_score_correction.bias",
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
    "language_model.": "",
}


@dataclasses.dataclass
class Contents:
    """A tensor is float32 values, or blocks with their type."""

    architecture: str
    keys: dict
    tensors: dict

    def quantized(self, type_of):
        """`type_of` is a type, or gives one or None for a matrix's name."""
        tensors = dict(self.tensors)
        for name, values in self.tensors.items():
            kind = type_of if isinstance(type_of, str) else type_of(name)
            is_matrix = values.ndim > 1 and name.endswith("weight") and not re.search("gate_inp|conv1d", name)
            if kind and is_matrix:
                tensors[name] = blocks_of(values, GGMLQuantizationType[kind]), GGMLQuantizationType[kind]
        return dataclasses.replace(self, tensors=tensors)

    def apart(self):
        """Of a model with an MTP layer: what the converter writes with --no-mtp, and with --mtp."""
        keys = {
            key: value[:2] if key.endswith(("recurrent_layers", "compress_ratios")) else value
            for key, value in self.keys.items()
        }
        keys["{}.block_count"] -= keys.pop("{}.nextn_predict_layers")
        layer = {name: tensor for name, tensor in self.tensors.items() if name.startswith("blk.2.")}
        rest = {name: tensor for name, tensor in self.tensors.items() if name not in layer}
        shared = {name: tensor for name, tensor in rest.items() if name.startswith(("token_embd", "output"))}
        its_keys = {key: value for key, value in self.keys.items() if ".ple." not in key}
        return Contents(self.architecture, keys, rest), Contents(self.architecture, its_keys, shared | layer)

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.keys.items():
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            is_wide = isinstance(value, list) and type(value[0]) is int and max(value) >= 2**31
            within = GGUFValueType.UINT64 if is_wide else None
            writer.add_key_value(key.replace("{}", self.architecture), value, kind, within)
        for name, tensor in self.tensors.items():
            values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, values, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def blocks_of(values, kind):
    """The gguf package can't quantize to the K and IQ types, so those get random blocks."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        from benchmarks.random_gguf import random_blocks

        return random_blocks(kind, values.shape, np.random.default_rng(int(torch.randint(1 << 30, ()))))


def converted(model, mtp_extras=None, *, joins=False):
    """With `mtp_extras`, the last layer is an MTP layer. `joins` gives the newest converter's layout of Qwen3.5."""
    config = _text_config(model)
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    named_as = _NAMED_AS.get(architecture, architecture)
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == named_as)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {}
    for key, tensor in model.state_dict().items():
        if key not in model.all_tied_weights_keys and not _LEFT_OUT.search(key):
            for stored, values in _stored(config, architecture, key, tensor):
                name = _newer_name(stored) or names.get_name(stored, (".weight", ".bias"))
                tensors[name] = values.contiguous().numpy().copy()
    # The gguf package has these names for few of the architectures that store them.
    for key, tensor in (mtp_extras or {}).items():
        stem = key.removeprefix("model.layers.2.").replace("shared_head.", "shared_head_")
        name = _newer_name(key) or f"blk.2.nextn.{stem}"
        tensors[name] = (tensor + 1 if _holds_one_more(architecture, key) else tensor).numpy()
    if "blk.2.nextn.fc_hidden.weight" in tensors:
        halves = [tensors.pop(f"blk.2.nextn.fc_{name}.weight") for name in ("embedding", "hidden")]
        tensors["blk.2.nextn.eh_proj.weight"] = np.concatenate(halves, 1)
    for joined, first, second in (
        ("hc_attn_down_inject", "hc_attn_down", "hc_attn_inject"),
        ("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"),
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ):
        for name in [name for name in tensors if joins and name.endswith(f".{first}.weight")]:
            halves = tensors.pop(name), tensors.pop(name.replace(first, second))
            tensors[name.replace(first, joined)] = np.concatenate(halves)
    keys = _keys(config, architecture) | _rope(model, tensors) | ({"nextn_predict_layers": 1} if mtp_extras else {})
    keys |= _own_keys(model, architecture, tensors)
    return Contents(architecture, {f"{{}}.{key}": value for key, value in keys.items()}, tensors)


def _text_config(model):
    """With the sizes of its first layer, where they differ."""
    config = model.config.get_text_config()
    return config.per_layer_config[0] if config.is_heterogeneous else config


def _newer_name(key):
    key = key.replace("mlp_hyper", "ffn_hyper")
    for pattern, name in _NEWER_NAMES.items():
        if re.search(pattern, key):
            return re.sub(pattern, name, key).replace("model.layers", "blk")
    return None


def _own_keys(model, architecture, tensors):
    """It also adds the tensors that the converter makes up."""
    config = model.config.get_text_config()
    keys = {}
    if architecture.startswith(("gemma4", "muse", "olmo2")):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if architecture.startswith("gemma4"):
        layers = model.get_decoder().layers
        full = config.per_layer_config[len(layers) - 1].head_dim
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: full, f"{key}_swa": layers[0].self_attn.head_dim}
        keys["feed_forward_length"] = [layer.mlp.intermediate_size for layer in layers]
        keys["attention.head_count_kv"] = [config.per_layer_config[at].num_key_value_heads for at in range(len(layers))]
        keys["embedding_length_per_layer_input"] = getattr(config, "hidden_size_per_layer_input", 0)
        turning = int(full * config.rope_parameters["full_attention"]["partial_rotary_factor"] / 2)
        tensors["rope_freqs.weight"] = np.float32([1] * turning + [1e30] * (full // 2 - turning))
    if architecture == "gemma4-assistant":
        keys |= {"embedding_length_out": model.backbone_hidden_size, "nextn_predict_layers": config.num_hidden_layers}
    if architecture == "muse-glimmer":
        for layer in range(config.num_hidden_layers):
            for name, factor in (("q", config.qk_scale_factor), ("k", 1)):
                tensors[f"blk.{layer}.attn_{name}_norm.weight"] = np.full(config.head_dim, factor, np.float32)
    if architecture == "minimax-m2":
        keys |= {"expert_feed_forward_length": config.intermediate_size, "expert_gating_func": 2}
    if architecture == "smollm3":
        keys["attention.rope_pattern"] = list(map(bool, config.no_rope_layers))
    if "vl" in architecture:
        keys["rope.dimension_sections"] = [*config.rope_parameters["mrope_section"][:3], 0]
    if architecture == "qwen4exp":
        blocks = [config.indexer_compress_ratio * (kind != "linear_attention") for kind in config.layer_types]
        keys |= {"attention.compress_ratios": blocks, "ple.eos_token_id": config.eos_token_id}
        keys["ple.layers"] = [layer - 1 for layer in config.ple_layer_ids]
        ngrams = model.model.layers[keys["ple.layers"][0]].ple.ple_embedding
        keys |= {key: getattr(ngrams, name).tolist() for name, key in _HASH_KEYS.items()}
    return keys


def _keys(config, architecture):
    keys = {
        key: getattr(config, name, None)
        for key, names in _KEYS.items()
        for name in names.split()
        if hasattr(config, name)
    }
    keys = {key: value for key, value in keys.items() if value is not None} | {"block_count": config.num_hidden_layers}
    if architecture in ("deepseek2", "glm4moe"):
        keys |= {"expert_weights_norm": config.norm_topk_prob, "expert_gating_func": 2}
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "deepseek2":  # As one head of keys and values, which is the latent.
        keys["attention.head_count_kv"] = 1
        keys["attention.key_length"] = config.kv_lora_rank + config.qk_rope_head_dim
        keys["attention.value_length"] = config.kv_lora_rank
    if architecture.startswith(("qwen35", "qwen4")):
        keys["rope.dimension_sections"] = [11, 11, 10, 0]
    if "ssm.state_size" in keys:
        keys["full_attention_interval"] = [kind != "linear_attention" for kind in config.layer_types].index(True) + 1
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config.layer_types]
    return keys


def _rope(model, tensors):
    config = _text_config(model)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rotated = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    keys = {"freq_base": rope["rope_theta"], "dimension_count": rotated}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"scaling.type": rope["rope_type"], "scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "mscale_all_dim" in rope:
        share = 1.0 if config.model_type == "ministral3" else 0.1
        keys["scaling.yarn_log_multiplier"] = share * rope["mscale_all_dim"]
    if "attention_factor" in rope:
        keys["scaling.yarn_attn_factor"] = rope["attention_factor"]
    if "sliding_attention" in config.rope_parameters:
        keys["freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    if rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        keys["scaling.attn_factor"] = math.sqrt(1 + math.log(config.max_position_embeddings / original, original))
        tensors |= {f"rope_factors_{name}.weight": np.float32(rope[f"{name}_factor"]) for name in ("long", "short")}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, rotated, 2) / rotated)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    growth = {"attention.temperature_scale": rope["llama_4_scaling_beta"]} if "llama_4_scaling_beta" in rope else {}
    return {f"rope.{key}": value for key, value in keys.items()} | growth


def _holds_one_more(architecture, key):
    if architecture == "muse-glimmer":
        return key.endswith("layernorm.weight")
    is_offset = architecture.startswith(("gemma2", "gemma3", "qwen35", "qwen3next", "qwen4"))
    return is_offset and re.search(r"(norm|\.norm_\w+)\.weight$", key) and "linear_attn" not in key


def _stored(config, architecture, key, tensor):
    for name, stored in _STORED_NAMES.items():
        key = key.replace(name, stored)
    if _holds_one_more(architecture, key):
        yield key, tensor + 1
    elif architecture in _PERMUTED and re.search(r"\.[qk]_proj", key):
        yield key, tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    elif "index_qk_proj" in key:
        yield key.replace("index_qk", "q"), tensor[: -config.indexer_head_dim]
        yield key.replace("index_qk", "k"), tensor[-config.indexer_head_dim :]
    elif "ple.conv1d" in key:
        yield key, tensor.squeeze(1)
    elif ".experts." in key and architecture == "gemma4":
        yield f"{key}.weight", tensor
    elif ".experts." in key:
        yield from _stored_experts(architecture == "gpt-oss", key, tensor)
    elif "kv_b_proj" in key:
        by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
        yield key.replace("kv_b", "k_b"), by_head[:, : config.qk_nope_head_dim].mT
        yield key.replace("kv_b", "v_b"), by_head[:, config.qk_nope_head_dim :]
    elif "linear_attn" in key:
        yield from _stored_deltanet(config, architecture != "qwen3next", key, tensor)
    else:
        yield key, tensor.squeeze(0) if tensor.dim() > 1 else tensor


def _stored_experts(is_interleaved, key, tensor):
    stem, is_bias, _ = key.partition("_bias")
    suffix = ".bias" if is_bias else ".weight"
    rows = tensor.mT if is_interleaved and not is_bias else tensor
    if stem.endswith("down_proj"):
        yield stem + suffix, rows
        return
    gate, up = (rows[:, 0::2], rows[:, 1::2]) if is_interleaved else rows.chunk(2, 1)
    yield stem.replace("gate_up", "gate") + suffix, gate
    yield stem.replace("gate_up", "up") + suffix, up


def _stored_deltanet(config, tiles, key, tensor):
    heads = config.linear_num_key_heads
    share = config.linear_num_value_heads // heads
    keys = 2 * heads * config.linear_key_head_dim

    def tiled(rows):
        return rows.unflatten(0, (heads, share, -1)).transpose(0, 1).flatten(0, 2) if tiles else rows

    if "in_proj_qkvz" in key:
        sizes = [config.linear_key_head_dim] * 2 + [share * config.linear_value_head_dim] * 2
        *qkv, z = (part.flatten(0, 1) for part in tensor.unflatten(0, (heads, -1)).split(sizes, 1))
        yield key.replace("qkvz", "qkv"), torch.cat(qkv)
        yield key.replace("qkvz", "z"), z
    elif "in_proj_qkv" in key or "conv1d" in key:
        yield key, torch.cat([tensor[:keys], tiled(tensor[keys:])]).squeeze(1)
    elif "out_proj" in key:
        yield key, tiled(tensor.T).T
    elif "A_log" in key:
        yield key, tiled(-tensor.exp())
    else:
        yield key, tensor if "norm" in key else tiled(tensor)


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def tokenizer_keys(pre="smollm", controls=("<s>", "<|endoftext|>", "<|im_end|>")):
    """Of a byte-level vocabulary: 256 bytes, four merges, <think> and the controls."""
    merges = ["h e", "\u0120 \u0120", "1 2", "\u0120 1"]
    plain = [*bytes_to_unicode().values(), *(merge.replace(" ", "") for merge in merges)]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*plain, "<think>", *controls],
        "token_type": [1] * len(plain) + [4] + [3] * len(controls),
        "merges": merges,
        "bos_token_id": 261,
        "eos_token_id": 262,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": CHAT_TEMPLATE}
