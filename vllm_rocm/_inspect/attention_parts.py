"""A model's attention layers, as parts that read no weights."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from vllm_rocm._ops.core.layers import AttentionLayer
from vllm_rocm._transformers.attention.choice import is_attention_layer, why_attention_stays
from vllm_rocm._transformers.attention.interface import why_not_heads
from vllm_rocm._transformers.coverage import ModelPart, text_modules
from vllm_rocm._transformers.generate.families import FAMILIES

# Models have no common names for these.
_HEADS = ("num_heads", "num_attention_heads", "n_heads")
_KEY_SIZES = ("qk_head_dim", "head_dim", "head_size", "attention_head_size")


def attention_parts(model: nn.Module, context: int) -> Iterator[ModelPart]:
    """`model` must be accelerated."""
    reasons = why_attention_stays(model)
    for name, module in text_modules(model).items():
        if module not in reasons:
            continue
        key_size = _size(module, _KEY_SIZES)
        heads = _size(module, _HEADS) or _size(getattr(module, "config", None), _HEADS)
        if not is_attention_layer(module) or not key_size or not heads:
            yield ModelPart(name, 0, None, reasons[module])
            continue
        value_size = _size(module, ("v_head_dim",)) or key_size
        kv_heads = max(heads // (_size(module, ("num_key_value_groups",)) or 1), 1)
        layer = AttentionLayer(name, heads, kv_heads, key_size, context, 0 if value_size == key_size else value_size)
        yield ModelPart(name, 0, layer, reasons[module] or why_not_heads(key_size, value_size))
        if not reasons[module]:
            yield from _latent_parts(name, module, heads, context)


def _latent_parts(name: str, module: Any, heads: int, context: int) -> Iterator[ModelPart]:
    """The fused decoder attends over the latents themselves."""
    if module.config.model_type in FAMILIES and hasattr(module, "kv_lora_rank"):
        latent = module.kv_lora_rank
        row = latent + module.qk_rope_head_dim
        layer = AttentionLayer(name, heads, 1, row, context, latent, is_latent=True)
        yield ModelPart(f"{name}.decode", 0, layer, why_not_heads(row, latent))


def _size(holder: Any, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if type(value := getattr(holder, name, None)) is int), None)
