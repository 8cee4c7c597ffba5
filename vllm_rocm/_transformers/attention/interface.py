"""Our function in transformers' AttentionInterface. Importing this registers it, under names that only we select.

It has one name for each implementation that it stands in for. Whatever the kernel can't compute goes to that one.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vllm_rocm import _plan
from vllm_rocm._ops.core.eligibility import card_for, needs_gradient
from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import record_fallback
from vllm_rocm._transformers.attention import indexed
from vllm_rocm._transformers.attention.mask_interface import build_mask, plan_for
from vllm_rocm._transformers.attention.masks import AttentionShape
from vllm_rocm._transformers.attention.pages import attend
from vllm_rocm._transformers.attention.previous import CallSite, call_site_of
from vllm_rocm._transformers.layers.stock_code import has_own_forward

OUR_NAMES = {"sdpa": "vllm_rocm_sdpa", "eager": "vllm_rocm_eager"}

# Any other keyword may change the result. sdpa and eager take the window and the packing from the mask alone.
_KNOWN_KEYWORDS = {
    "dropout", "scaling", "is_causal", "softcap", "s_aux", "sinks", "output_attentions", "sliding_window",
    "position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx",
    "deterministic", "use_cache", "return_dict", "logits_to_keep", "labels", "num_items_in_batch",
    "output_hidden_states", "output_router_logits", "tokenizer", "input_ids", "indices",
}  # fmt: skip


@pickled_as("AttentionBinding")
@dataclass(frozen=True)
class AttentionBinding:
    """What a layer keeps of ours. A pickled model names this class, so loading one registers our function."""

    previous: str
    site: CallSite


def bind(layer: nn.Module, previous: str) -> AttentionBinding:
    binding = layer.__dict__.get("_vllm_rocm_attention")
    if binding is None or binding.previous != previous:
        binding = layer.__dict__["_vllm_rocm_attention"] = AttentionBinding(previous, call_site_of(layer, previous))
    return binding


def why_not_stock(binding: AttentionBinding) -> str | None:
    """Why our kernel can't stand in for the function that the layer would call now."""
    function = binding.site.function(binding.previous)
    is_eager = binding.previous == "eager"
    is_stock = binding.site.is_stock_eager(function) if is_eager else function is sdpa_attention_forward
    if not is_stock:
        return f"another function has been put in place of {binding.previous} attention"
    if not is_eager and nn.functional.scaled_dot_product_attention is not torch_internals.built_in_sdpa:
        return "another function has been put in place of torch's scaled_dot_product_attention"
    if is_eager and binding.site.eager_formula is None:
        return "the model's eager attention has a formula of its own"
    return None


@torch.compiler.assume_constant_result
def why_not_heads(key_size: int, value_size: int) -> str | None:
    return _plan.head_size_unsupported(key_size, value_size)


def why_not_softcap(softcap: object) -> str | None:
    is_usual = isinstance(softcap, int | float) and 0 < softcap < math.inf
    return None if is_usual else f"the softcap is {softcap}; expected a positive number"


def _attention(previous: str, layer: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    binding = bind(layer, previous)
    try:
        return _on_our_kernel(binding, layer, *args, **options), None
    except UnsupportedError as error:
        record_fallback(error.args[0])
    if len(args) > 3:
        args = *args[:3], _as_stock_had_it(binding, layer, args[3], options), *args[4:]
    return binding.site.function(previous)(layer, *args, **options)


def _as_stock_had_it(binding: AttentionBinding, layer: nn.Module, mask: Any, options: dict[str, Any]) -> Any:
    """transformers makes a boolean mask of indices only if attention is named sdpa. A blind query then gets zeros."""
    is_of_indices = options.get("indices") is not None and indexed.has_stock_mask(binding.site, layer)
    was_boolean = is_of_indices and binding.previous == "sdpa" and isinstance(mask, Tensor) and mask.is_floating_point()
    return mask == 0 if was_boolean else mask


def _on_our_kernel(
    binding: AttentionBinding, layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None,
    *more: Any, **options: Any,
) -> Tensor:  # fmt: skip
    is_eager = binding.previous == "eager"
    reason = (
        why_not_stock(binding)
        or ("the attention function was given its options by position" if more else None)
        or _why_not_options(layer, is_eager, options)
        or (_who_may_read_weights(layer, binding.site) if is_eager else None)
        or _why_not_tensors(query, key, value, attention_mask, is_eager)
    )
    if reason:
        raise UnsupportedError(reason)
    formula = binding.site.eager_formula
    softcap = options.get("softcap") if formula is not None and formula.applies_softcap else None
    sinks = layer.sinks if formula is not None and formula.applies_sinks else None
    tensors = query, key, value, attention_mask, sinks
    if needs_gradient(*tensors):
        raise UnsupportedError("autograd needs a gradient")
    if not torch.compiler.is_compiling():
        card_for(tensors)

    batch, heads, queries, head_size = query.shape
    scale = head_size**-0.5 if options.get("scaling") is None else options["scaling"]
    scoring = scale, softcap, sinks
    # Without a mask, stock attention sees every key, whatever the indices say.
    indices = None if attention_mask is None else options.get("indices")
    if indices is not None:
        indexed.require_indices(query, indices)
    if indices is None or indexed.is_better_dense(query, key, indices):
        mask = _as_stock_had_it(binding, layer, attention_mask, options)
        out, blind_queries = _follow_mask(query, key, value, mask, _is_causal(layer, options) and not is_eager, scoring)
    else:
        if not is_eager:
            indexed.require_no_faster_sdpa(query, key, indices)
        has_stock_mask = indexed.has_stock_mask(binding.site, layer)
        if not has_stock_mask:
            indexed.require_same_choice(indices, attention_mask, key.shape[2])
        out = indexed.attend_to_indices(query, key, value, indices, *scoring)
        # The mean below reads every value. A single query of a stock layer is no padding, and so is not blind.
        may_swamp = is_eager and queries > 1 if has_stock_mask else attention_mask.is_floating_point()
        blind_queries = indexed.blind_queries(indices, key.shape[2]) if may_swamp else None
    out = out.view(batch, queries, heads, value.shape[3])
    if blind_queries is not None and sinks is None:
        # The mask swamps such a query's scores, so stock attention weights all keys alike.
        mean = value.mean(2).repeat_interleave(heads // key.shape[1], 1)
        out = torch.where(blind_queries.view(batch, queries, 1, 1), mean[:, None], out)
    return out


def _is_causal(layer: nn.Module, options: dict[str, Any]) -> bool:
    is_causal = options.get("is_causal")
    return bool(getattr(layer, "is_causal", True) if is_causal is None else is_causal)


def _follow_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, scoring: tuple[float, float | None, Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    """Returns the result, and the queries from which an additive mask hides every key."""
    batch, _, queries, _ = q.shape
    sizes = AttentionShape(batch, queries, k.shape[2], k.shape[1], q.device)
    plan = plan_for(mask, sizes, is_causal and bool(queries > 1))
    out = attend(q, k, v, plan.pages[0], *scoring)
    for pages in plan.pages[1:]:
        out += attend(q, k, v, pages, *scoring)
    return out, plan.blind_queries


def _why_not_options(layer: Any, is_eager: bool, options: dict[str, Any]) -> str | None:
    for name, value in options.items():
        if value is not None and name not in _KNOWN_KEYWORDS:
            return f"the attention function was given {name}"
    if options.get("dropout") and (layer.training or not is_eager):
        return "attention dropout is on"
    if options.get("output_attentions") or getattr(layer.config, "output_attentions", False):
        return "the attention weights are asked for"
    if not isinstance(options.get("scaling"), float | int) and (is_eager or options.get("scaling") is not None):
        return "the scale of the scores is not a number"
    if (softcap := options.get("softcap")) is not None and (reason := why_not_softcap(softcap)):
        return reason
    if not is_eager and any(options.get(name) is not None for name in ("softcap", "s_aux", "sinks")):
        return "transformers' sdpa attention has no softcap or sinks; load the model with attn_implementation='eager'"
    return None


def _who_may_read_weights(layer: nn.Module, site: CallSite) -> str | None:
    """Eager attention returns its weights, and ours has none to return."""
    # transformers' own hooks collect them only when they are asked for.
    _, own_hooks = torch_internals.hook_tables(layer)
    _, global_hooks = torch_internals.global_hook_tables()
    for hook in (*own_hooks.values(), *global_hooks.values()):
        if not getattr(hook, "__module__", "").startswith("transformers."):
            return "a hook on the layer may read the attention weights"
    if has_own_forward(layer) or type(layer).forward.__module__ != site.module_name:
        return "code around the layer's forward may read the attention weights"
    return None


def _why_not_tensors(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_eager: bool) -> str | None:
    if q.dim() != 4 or k.dim() != 4 or not q.numel() or not k.numel():
        return "the queries or keys are empty, or not [batch, heads, tokens, head size]"
    if k.shape[:3] != v.shape[:3] or k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3] or q.shape[1] % k.shape[1]:
        return "the shapes of the queries, keys and values do not match"
    if q.dtype not in HALVES or k.dtype != q.dtype or v.dtype != q.dtype or torch_internals.is_any_autocast_enabled():
        return "attention takes float16 or bfloat16, without autocast"
    # Eager attention adds a boolean mask to the scores, as it does any other.
    mask_dtypes = (q.dtype, torch.float32) if is_eager else (q.dtype, torch.float32, torch.bool)
    if mask is not None and (type(mask) is not Tensor or mask.dtype not in mask_dtypes):
        return "the mask is not of a kind that transformers makes"
    return why_not_heads(operator.index(q.shape[3]), operator.index(v.shape[3]))


def _register(previous: str) -> None:
    def attention(module: nn.Module, *args: Any, **options: Any) -> Any:
        return _attention(previous, module, args, options)

    def mask(*args: Any, **options: Any) -> Any:
        return build_mask(previous, *args, **options)

    AttentionInterface.register(OUR_NAMES[previous], attention)
    AttentionMaskInterface.register(OUR_NAMES[previous], mask)


for _previous in OUR_NAMES:
    _register(_previous)
