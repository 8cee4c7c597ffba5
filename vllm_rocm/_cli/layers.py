"""The shapes that `explain`, `bench` and `tune` work on: typed in, or read from a model's config.json."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

Config = Annotated[Path | None, typer.Option("--config", help="A model's config.json, or its folder.")]
Shapes = Annotated[list[str] | None, typer.Option("--shape", metavar="MxK", help="A weight's shape. May be repeated.")]
Tokens = Annotated[list[int] | None, typer.Option("--tokens", "-n", min=1, help="A token count. May be repeated.")]
Int4 = Annotated[
    int, typer.Option("--int4", metavar="GROUP", min=0, help="Take the weights as int4 in groups of this size.")
]

_MOST_SIZE = 2**30
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@dataclass(frozen=True)
class Linear:
    name: str
    m: int
    k: int
    bias: bool = False
    stays_dense: bool = False


@dataclass(frozen=True)
class Layers:
    linears: list[Linear]
    norms: dict[str, int] = field(default_factory=dict)
    heads: tuple[int, int, int] | None = None  # Query heads, KV heads, head size.


def gather(config: Path | None, shapes: Sequence[str] | None, default: dict[str, int] | None = None) -> Layers:
    typed = [Linear(text, *_parse_shape(text)) for text in shapes or ()]
    if config is None and not typed and default is None:
        raise typer.BadParameter("give --shape MxK or --config config.json")
    if config is None:
        return Layers(typed) if typed else _of_model(default or {})
    try:
        model = _of_model(_read(config / "config.json" if config.is_dir() else config))
    except (OSError, ValueError, RecursionError) as error:
        raise typer.BadParameter(f"{config}: {error}", param_hint="--config") from None
    return Layers(model.linears + typed, model.norms, model.heads)


def _parse_shape(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]+)\s*[x\u00d7*,]\s*([0-9]+)\s*", text, re.IGNORECASE)
    if not found or not all(0 < int(size) <= _MOST_SIZE for size in found.groups()):
        raise typer.BadParameter(f"{text!r} is not two positive sizes, such as 4096x14336", param_hint="--shape")
    return int(found[1]), int(found[2])


def _read(path: Path) -> dict[str, Any]:
    config = json.loads(path.read_bytes())
    if not isinstance(config, dict):
        raise ValueError("it is not a JSON object")
    text_config = config.get("text_config")
    return config | text_config if isinstance(text_config, dict) else config


def _of_model(config: dict[str, Any]) -> Layers:
    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= _MOST_SIZE:
            raise ValueError(f"{key} is {value!r}; a Llama-style config has a positive integer there")
        return value

    hidden, q_heads, inner = size("hidden_size"), size("num_attention_heads"), size("intermediate_size")
    kv_heads, head = size("num_key_value_heads", q_heads), size("head_dim", hidden // q_heads)
    if q_heads % kv_heads:
        raise ValueError(f"num_attention_heads, {q_heads}, is not a multiple of num_key_value_heads, {kv_heads}")
    kind = str(config.get("model_type"))
    o_bias, mlp_bias = config.get("attention_bias") is True, config.get("mlp_bias") is True
    qkv_bias, tied = (
        o_bias or kind.startswith("qwen2"),
        config.get("tie_word_embeddings", kind.startswith("gemma")) is True,
    )
    linears = [
        Linear("q_proj", q_heads * head, hidden, qkv_bias),
        Linear("k_proj, v_proj", kv_heads * head, hidden, qkv_bias),
        Linear("qkv_proj (vLLM)", (q_heads + 2 * kv_heads) * head, hidden, qkv_bias),
        Linear("o_proj", hidden, q_heads * head, o_bias),
        Linear("gate_proj, up_proj", inner, hidden, mlp_bias),
        Linear("gate_up_proj (vLLM)", 2 * inner, hidden, mlp_bias),
        Linear("down_proj", hidden, inner, mlp_bias),
        Linear("lm_head", size("vocab_size"), hidden, stays_dense=tied),
    ]
    per_head = {"q_norm, k_norm": head} if kind.startswith(("qwen3", "gemma3")) else {}
    return Layers(linears, {"layer norms": hidden} | per_head, (q_heads, kv_heads, head))


def group_for(layer: Linear, group: int) -> int:
    """The int4 group size that this layer gets, or 0 when it is dense."""
    if group and (group < 8 or group & (group - 1)):
        raise typer.BadParameter(f"{group} is not a power of two from 8 up", param_hint="--int4")
    sizes = (size for size in (group, 128, 64, 32) if size <= group and layer.k % size == 0)
    return next(sizes, 0) if group and not layer.stays_dense else 0
