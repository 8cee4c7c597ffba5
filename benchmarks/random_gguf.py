"""Writes a GGUF file of a model's shape, for timing. It has random blocks under small scales, and no tokenizer."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Q4_K = gguf.GGMLQuantizationType.Q4_K
Q6_K = gguf.GGMLQuantizationType.Q6_K
F32 = gguf.GGMLQuantizationType.F32

_ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
# Where a block's fp16 scales start, and values for them that give weights a spread near 0.02.
_SCALES = {Q4_K: (0, [1e-4, 7.5e-4]), Q6_K: (208, [1.5e-5])}
_POOL_BLOCKS = 65537

Entry = tuple[str, tuple[int, ...], Any]  # A name, a shape, and a type or the value of every element.


def write_q4_k_m(file: Path, config: Any) -> None:
    writer = gguf.GGUFWriter(file, _ARCHITECTURES[config.model_type])
    _add_settings(writer, config)
    entries = list(_tensors(config))
    for name, shape, kind in entries:
        stored = F32 if isinstance(kind, float) else kind
        in_bytes = gguf.quant_shape_to_byte_shape(shape, stored)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for _, shape, kind in entries:
        if isinstance(kind, float):
            writer.write_tensor_data(np.full(shape, kind, np.float32))
        else:
            blocks = _pool(kind)[random.integers(_POOL_BLOCKS // 2) :]
            writer.write_tensor_data(np.resize(blocks, gguf.quant_shape_to_byte_shape(shape, kind)))
    writer.close()


@functools.cache
def _pool(kind: Any) -> Any:
    random = np.random.default_rng(int(kind))
    if kind == F32:
        return (0.02 * random.standard_normal((_POOL_BLOCKS, 64))).astype(np.float32).view(np.uint8)
    blocks = random.integers(0, 256, (_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    start, scales = _SCALES[kind]
    signs = random.choice([-1.0, 1.0], (_POOL_BLOCKS, 1))
    blocks[:, start : start + 2 * len(scales)] = (signs * scales).astype(np.float16).view(np.uint8)
    return blocks


def _experts(config: Any) -> int:
    return getattr(config, "num_experts", 0)


def _width(config: Any) -> int:
    return config.moe_intermediate_size if _experts(config) else config.intermediate_size


def _is_hybrid(config: Any) -> bool:
    return hasattr(config, "linear_num_value_heads")


def _add_settings(writer: Any, config: Any) -> None:
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(131072)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(_width(config))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_dimension_count(config.head_dim // (4 if _is_hybrid(config) else 1))
    if _experts(config):
        writer.add_expert_count(_experts(config))
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(_width(config))
    if _is_hybrid(config):
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    if _is_hybrid(config) and _experts(config):
        writer.add_expert_shared_feed_forward_length(_width(config))


def _tensors(config: Any) -> Iterator[Entry]:
    hidden = config.hidden_size
    layers = config.num_hidden_layers
    yield "token_embd.weight", (config.vocab_size, hidden), Q4_K
    yield "output_norm.weight", (hidden,), 1.0
    yield "output.weight", (config.vocab_size, hidden), Q6_K
    for index in range(layers):
        # The recipe gives some weights more bits in the first and the last eighth, and in every third layer between.
        is_wider = index < layers // 8 or index >= 7 * layers // 8 or (index - layers // 8) % 3 == 2
        wider = Q6_K if is_wider else Q4_K
        is_recurrent = _is_hybrid(config) and config.layer_types[index] == "linear_attention"
        norms = "attn_norm", "post_attention_norm" if _is_hybrid(config) else "ffn_norm"
        entries: list[Entry] = [(f"{name}.weight", (hidden,), 1.0) for name in norms]
        entries += (_deltanet if is_recurrent else _attention)(config, wider)
        entries += _mlp(config, wider)
        yield from ((f"blk.{index}.{name}", shape, kind) for name, shape, kind in entries)


def _attention(config: Any, wider: Any) -> Iterator[Entry]:
    hidden = config.hidden_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    yield "attn_q.weight", (queries * (2 if _is_hybrid(config) else 1), hidden), Q4_K
    yield "attn_k.weight", (keys, hidden), Q4_K
    yield "attn_v.weight", (keys, hidden), wider
    yield "attn_output.weight", (hidden, queries), Q4_K
    if config.model_type != "llama":
        yield from ((f"attn_{name}_norm.weight", (config.head_dim,), 1.0) for name in "qk")


def _deltanet(config: Any, wider: Any) -> Iterator[Entry]:
    hidden = config.hidden_size
    heads = config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    yield "attn_qkv.weight", (channels, hidden), wider
    yield "attn_gate.weight", (values, hidden), Q4_K
    yield "ssm_conv1d.weight", (channels, config.linear_conv_kernel_dim), F32
    yield "ssm_alpha.weight", (heads, hidden), Q4_K
    yield "ssm_beta.weight", (heads, hidden), Q4_K
    yield "ssm_norm.weight", (config.linear_value_head_dim,), 1.0
    yield "ssm_out.weight", (hidden, values), Q4_K
    yield "ssm_dt.bias", (heads,), 0.0
    yield "ssm_a", (heads,), -0.1


def _mlp(config: Any, wider: Any) -> Iterator[Entry]:
    hidden = config.hidden_size
    width = _width(config)
    stacks: dict[str, tuple[int, ...]] = {"_exps": (_experts(config),)} if _experts(config) else {"": ()}
    if _experts(config):
        yield "ffn_gate_inp.weight", (_experts(config), hidden), F32
    if _experts(config) and _is_hybrid(config):
        stacks["_shexp"] = ()
        yield "ffn_gate_inp_shexp.weight", (hidden,), F32
    for suffix, count in stacks.items():
        yield f"ffn_gate{suffix}.weight", (*count, width, hidden), Q4_K
        yield f"ffn_up{suffix}.weight", (*count, width, hidden), Q4_K
        yield f"ffn_down{suffix}.weight", (*count, hidden, width), wider
