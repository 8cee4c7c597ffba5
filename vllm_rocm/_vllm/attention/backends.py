"""vLLM's choice of an attention backend for a layer, which the platform makes and no registry can change."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_rocm import _plan
from vllm_rocm._ops.attention.paged import kernels_read
from vllm_rocm._vllm import hooks, report, self_check, signatures

# A name of our own would not do: a spawned engine unpickles its configuration before it loads any plugin.
SLOT = AttentionBackendEnum.CUSTOM
FP8_CACHES = ("fp8", "fp8_e4m3")
PLAIN_CACHES = ("auto", "float16", "bfloat16")

_LAYER_FIELDS = (
    "head_size dtype kv_cache_dtype block_size use_mla has_sink use_sparse use_mm_prefix use_per_head_quant_scales "
    "attn_type has_sliding_window use_non_causal use_batch_invariant use_kv_connector use_pcp "
    "use_adaptive_verification use_dcp use_rswa use_hisparse"
)

Choice = Callable[[], str]


def path_of(backend: type) -> str:
    return f"{backend.__module__}.{backend.__name__}"


def choose_first(feature: str, choose: Callable[[Any, Any, Choice], str | None]) -> None:
    """`choose` gets the backend that the user named, the layer's description and vLLM's choice. None accepts that."""
    theirs = current_platform.get_attn_backend_cls

    def get_attn_backend_cls(selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
        @functools.cache
        def vllms_choice() -> str:
            return theirs(selected_backend, attn_selector_config=attn_selector_config, num_heads=num_heads)

        if selected_backend is not SLOT:
            vllms_choice()  # vLLM's own error must not be taken for ours.
        ours = None
        with report.skipping_on_error(feature):
            ours = choose(selected_backend, attn_selector_config, vllms_choice)
        return ours or vllms_choice()

    adapted = signatures.adapted(feature, get_attn_backend_cls, type(current_platform).get_attn_backend_cls, theirs)
    hooks.replace(current_platform, "get_attn_backend_cls", adapted)


def why_not(feature: str, layer: Any, *variant: Hashable) -> str | None:
    """Why our kernels can't attend as the layer's description asks."""
    if field := signatures.new_field(layer, _LAYER_FIELDS):
        return field
    reason = why_not_cache(layer.kv_cache_dtype or "auto", layer.head_size, layer.dtype, layer.use_mla)
    return reason or self_check.why_not(feature, layer.dtype, *variant)


def why_not_cache(cache: str, head_size: int, dtype: torch.dtype, is_latent: bool) -> str | None:
    if cache not in FP8_CACHES and (cache not in PLAIN_CACHES or getattr(torch, cache, dtype) != dtype):
        return f"the cache is {cache}"
    keys = torch.empty(1, 16, 1, head_size, dtype=dtype, device="meta")
    if not kernels_read(keys, keys, keys[..., : _plan.MAX_VALUE_HEAD] if is_latent else keys):
        return f"a head is {head_size} of {dtype}"
    return None
