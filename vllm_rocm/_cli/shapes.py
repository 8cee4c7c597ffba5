"""The shapes that `explain`, `bench` and `tune` work on: typed in, or read from a model's config.json."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from vllm_rocm._ops.layers import AttentionLayer, Layer, LinearLayer, NormLayer

Config = Annotated[Path | None, typer.Option("--config", help="A model's config.json, or its folder.")]
Shapes = Annotated[list[str] | None, typer.Option("--shape", metavar="MxK", help="A weight's shape. May be repeated.")]
Tokens = Annotated[list[int] | None, typer.Option("--tokens", "-n", min=1, help="A token count. May be repeated.")]
Int4 = Annotated[
    int, typer.Option("--int4", metavar="GROUP", min=0, help="Take the weights as int4 in groups of this size.")
]

DEFAULT_CONTEXT = 4096
_MAX_SIZE = 2**30
_MAX_CONFIG_BYTES = 1 << 24
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def gather(
    config: Path | None,
    shapes: Sequence[str] | None,
    group: int,
    context: int = DEFAULT_CONTEXT,
    default: dict[str, int] | None = None,
) -> list[Layer]:
    """The layers that the options name, with the linear ones first. A `group` above 0 makes those int4."""
    if group and (group < 8 or group & (group - 1)):
        raise typer.BadParameter(f"{group} is not a power of two from 8 up", param_hint="--int4")
    typed: list[Layer] = [_linear(text, *_parse_shape(text), group) for text in shapes or ()]
    if config is None and not typed and default is None:
        raise typer.BadParameter("give --shape MxK or --config config.json")
    if config is None:
        return typed or _model_layers(default or {}, group, context)
    try:
        model = _model_layers(_read(config / "config.json" if config.is_dir() else config), group, context)
    except (OSError, ValueError, RecursionError) as error:
        raise typer.BadParameter(f"{config}: {error}", param_hint="--config") from None
    return sorted(model + typed, key=lambda layer: not isinstance(layer, LinearLayer))


def _linear(name: str, m: int, k: int, group: int, bias: bool = False) -> LinearLayer:
    """Where `group` does not divide k, the layer gets a smaller group that does, or stays dense."""
    if m > _MAX_SIZE:
        raise ValueError(f"{name} has {m} rows; expected up to 2^30")
    sizes = (size for size in (group, 128, 64, 32) if 0 < size <= group and k % size == 0)
    return LinearLayer(name, m, k, bias, next(sizes, 0))


def _parse_shape(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]+)\s*[x\u00d7*,]\s*([0-9]+)\s*", text, re.IGNORECASE)
    if not found or not all(0 < int(size) <= _MAX_SIZE for size in found.groups()):
        raise typer.BadParameter(f"{text!r} is not two positive sizes, such as 4096x14336", param_hint="--shape")
    return int(found[1]), int(found[2])


def _read(path: Path) -> dict[str, Any]:
    # It may be a pipe, as in `--config <(...)`, so only the limit ends a read.
    with path.open("rb") as stream:
        content = stream.read(_MAX_CONFIG_BYTES + 1)
    if len(content) > _MAX_CONFIG_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_CONFIG_BYTES} bytes")
    config = json.loads(content)
    if not isinstance(config, dict):
        raise ValueError("it is not a JSON object")
    text_config = config.get("text_config")
    return config | text_config if isinstance(text_config, dict) else config


def _model_layers(config: dict[str, Any], group: int, context: int) -> list[Layer]:
    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= _MAX_SIZE:
            raise ValueError(f"{key} is {value!r}; a Llama-style config has a positive integer there")
        return value

    hidden = size("hidden_size")
    inner = size("intermediate_size")
    q_heads = size("num_attention_heads")
    kv_heads = size("num_key_value_heads", q_heads)
    head = size("head_dim", hidden // q_heads)
    if q_heads % kv_heads:
        raise ValueError(f"num_attention_heads, {q_heads}, is not a multiple of num_key_value_heads, {kv_heads}")
    kind = str(config.get("model_type"))
    o_bias = config.get("attention_bias") is True
    qkv_bias = o_bias or kind.startswith("qwen2")
    mlp_bias = config.get("mlp_bias") is True
    tied = config.get("tie_word_embeddings", kind.startswith("gemma")) is True
    return [
        _linear("q_proj", q_heads * head, hidden, group, qkv_bias),
        _linear("k_proj, v_proj", kv_heads * head, hidden, group, qkv_bias),
        _linear("qkv_proj (vLLM)", (q_heads + 2 * kv_heads) * head, hidden, group, qkv_bias),
        _linear("o_proj", hidden, q_heads * head, group, o_bias),
        _linear("gate_proj, up_proj", inner, hidden, group, mlp_bias),
        _linear("gate_up_proj (vLLM)", 2 * inner, hidden, group, mlp_bias),
        _linear("down_proj", hidden, inner, group, mlp_bias),
        _linear("lm_head", size("vocab_size"), hidden, 0 if tied else group),
        NormLayer("layer norms", hidden),
        *([NormLayer("q_norm, k_norm", head)] if kind.startswith(("qwen3", "gemma3")) else []),
        AttentionLayer("attention", q_heads, kv_heads, head, context),
    ]
