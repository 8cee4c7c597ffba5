"""Qwen3-Next and Qwen3.5. The file's norms hold 1 + weight, and its `ssm_a` holds -exp(A_log).

In the model, the value heads of each key head lie together. A Qwen3.5 file has the first of every key head, and then
the second. Qwen3-Next's model has q, k, v and z of each key head together in one layer, and its file has them apart.
"""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm._transformers.gguf.sources import Computed, FileRows, Pick, Source, less_one, swapped
from vllm_rocm._transformers.gguf.usual import (
    Architecture,
    Described,
    ModelSettings,
    Wanted,
    expert_width,
    softmax_experts,
    usual_settings,
    usual_source,
)

STEMS = {
    "post_attention_layernorm": "post_attention_norm",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
}


def hybrid_settings(file: Described, model_type: str) -> ModelSettings:
    keys = file.keys
    value_heads = keys.count("ssm.time_step_rank")
    key_heads = keys.count("ssm.group_count")
    values = keys.size("ssm.inner_size")
    if value_heads % key_heads or values % value_heads:
        raise ValueError(f"its {value_heads} value heads don't fit {key_heads} key heads and {values} values")
    interval = keys.size("full_attention_interval", 4)
    by_interval = [(index + 1) % interval for index in range(file.layers)]
    is_recurrent = keys.numbers("attention.recurrent_layers", keys.count("block_count"), by_interval)[: file.layers]
    settings: dict[str, Any] = usual_settings(file, model_type, has_partial_rope=True) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent],
        "attention_bias": file.any_layer_has("attn_output.bias"),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": values // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }
    if model_type != "qwen3_next":
        sections = keys.numbers("rope.dimension_sections", range(3, 5), [11, 11, 10])
        settings["rope_parameters"] |= {
            "mrope_section": [int(each) for each in sections[:3]],
            "mrope_interleaved": True,
        }
    if model_type == "qwen3_5_text":
        return settings
    return {
        **settings,
        **softmax_experts(file, "num_experts"),
        "moe_intermediate_size": expert_width(file),
        "shared_expert_intermediate_size": expert_width(file, "ffn_down_shexp"),
    }


def _qwen3_next(file: Described) -> ModelSettings:
    """One layer can't hold two types. Qwen3.5-MoE computes the same, and has z in a layer of its own."""
    types = {name: tensor.type for name, tensor in file.tensors.items()}
    gates = [name for name in types if name.endswith(".attn_gate.weight")]
    is_mixed = any(types[name] != types.get(name.replace("attn_gate", "attn_qkv")) for name in gates)
    return hybrid_settings(file, "qwen3_5_moe_text" if is_mixed else "qwen3_next")


def source(wanted: Wanted, is_tiled: bool) -> Source:
    if wanted.module.startswith("linear_attn"):
        return _of_deltanet(wanted, is_tiled)
    rows = usual_source(wanted)
    return less_one(rows) if wanted.module.endswith("norm") else rows


def _of_deltanet(wanted: Wanted, is_tiled: bool) -> Source:
    config = wanted.config
    key_heads = config.linear_num_key_heads
    share = config.linear_num_value_heads // key_heads
    keys = key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    grouped = swapped(share if is_tiled else 1, key_heads)
    with_grouped_values = partial(_after, 2 * keys, grouped)
    match wanted.module.removeprefix("linear_attn.") if wanted.attribute == "weight" else wanted.attribute:
        case "A_log":
            return Computed(_log_of_negated, (wanted.block.rows("ssm_a", *wanted.shape).picked(grouped),))
        case "dt_bias":
            return wanted.rows("ssm_dt", *wanted.shape).picked(grouped)
        case "norm":
            return wanted.rows("ssm_norm", *wanted.shape)
        case "conv1d":
            return wanted.rows("ssm_conv1d", *wanted.shape).picked(with_grouped_values)
        case "out_proj":
            return wanted.rows("ssm_out", *wanted.shape)._replace(pick_columns=grouped if is_tiled else None)
        case "in_proj_qkv":
            return half(wanted, "attn_qkv", "attn_qkv_gate", 0, 2 * keys + 2 * values).picked(with_grouped_values)
        case "in_proj_z":
            return half(wanted, "attn_gate", "attn_qkv_gate", 2 * keys + values, 2 * keys + 2 * values).picked(grouped)
        case "in_proj_b":
            return _beta_or_alpha(wanted, 0, config).picked(grouped)
        case "in_proj_a":
            return _beta_or_alpha(wanted, 1, config).picked(grouped)
        case "in_proj_ba":
            return wanted.rows("ssm_ba", *wanted.shape)
    if "ssm_in.weight" in wanted.block:  # The first converter left `in_proj_qkvz` as it was.
        return wanted.rows("ssm_in", *wanted.shape)
    qkv = wanted.rows("attn_qkv", 2 * keys + values, config.hidden_size)
    z = wanted.rows("attn_gate", values, config.hidden_size)
    return (qkv + z).picked(partial(_by_key_head, key_heads, [keys, keys, values, values]))


def half(wanted: Wanted, own: str, joined: str, start: int, joined_rows: int) -> FileRows:
    """The newest converter joins two layers that share their input."""
    if f"{joined}.weight" not in wanted.block:
        return wanted.rows(own, *wanted.shape)
    rows, hidden = wanted.shape
    return wanted.rows(joined, joined_rows, hidden).between(start, start + rows)


def _beta_or_alpha(wanted: Wanted, which: int, config: Any) -> FileRows:
    heads, hidden = wanted.shape
    if "ssm_ba.weight" not in wanted.block:
        return half(wanted, ("ssm_beta", "ssm_alpha")[which], "ssm_beta_alpha", which * heads, 2 * heads)
    both = wanted.rows("ssm_ba", 2 * heads, hidden)
    return both.picked(lambda rows: rows.view(config.linear_num_key_heads, 2, -1)[:, which].flatten())


def _after(count: int, pick: Pick, rows: Tensor) -> Tensor:
    return torch.cat([rows[:count], pick(rows[count:])])


def _by_key_head(heads: int, sizes: list[int], rows: Tensor) -> Tensor:
    return torch.cat([part.view(heads, -1) for part in rows.split(sizes)], 1).flatten()


def _log_of_negated(decays: Tensor) -> Tensor:
    """A decay that underflowed to zero still gets a finite logarithm."""
    return torch.where(decays == 0, torch.finfo(decays.dtype).tiny, -decays).log()


_QWEN3_5 = Architecture(
    partial(hybrid_settings, model_type="qwen3_5_text"),
    partial(source, is_tiled=True),
    STEMS,
    may_have_mtp=True,
    names_mtp_apart=True,
)
ARCHITECTURES = {
    "qwen35": _QWEN3_5,
    "qwen35moe": dataclasses.replace(_QWEN3_5, settings=partial(hybrid_settings, model_type="qwen3_5_moe_text")),
    "qwen3next": dataclasses.replace(_QWEN3_5, settings=_qwen3_next, source=partial(source, is_tiled=False)),
}
