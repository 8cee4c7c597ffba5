"""vLLM's choice of an attention backend for a layer, which the platform makes and no registry can change."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_rocm import _plan
from vllm_rocm._ops.attention import kernels_read
from vllm_rocm._vllm import hooks, self_check

# A name of our own would not do: a spawned engine unpickles its configuration before it loads any plugin.
SLOT = AttentionBackendEnum.CUSTOM
FP8_CACHES = ("fp8", "fp8_e4m3")
PLAIN_CACHES = ("auto", "float16", "bfloat16")

Choice = Callable[[], str]


def path_of(backend: type) -> str:
    return f"{backend.__module__}.{backend.__name__}"


def prepare() -> None:
    hooks.require_parameters(current_platform.get_attn_backend_cls, "selected_backend attn_selector_config num_heads")


def choose_first(choose: Callable[[Any, Any, Choice], str | None]) -> None:
    """`choose` gets the backend that the user named, the layer's description and vLLM's choice. None accepts that."""
    theirs = current_platform.get_attn_backend_cls

    def get_attn_backend_cls(selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
        vllms_choice = functools.cache(lambda: theirs(selected_backend, attn_selector_config, num_heads))
        return choose(selected_backend, attn_selector_config, vllms_choice) or vllms_choice()

    hooks.replace(current_platform, "get_attn_backend_cls", get_attn_backend_cls)


def why_not(family: str, layer: Any) -> str | None:
    """Why our kernels can't attend over this layer's cache."""
    cache = layer.kv_cache_dtype or "auto"
    if cache not in FP8_CACHES and (cache not in PLAIN_CACHES or getattr(torch, cache, layer.dtype) != layer.dtype):
        return f"the cache is {cache}"
    keys = torch.empty(1, 16, 1, layer.head_size, dtype=layer.dtype, device="meta")
    if not kernels_read(keys, keys, keys[..., : _plan.MAX_VALUE_HEAD] if layer.use_mla else keys):
        return f"a head is {layer.head_size} of {layer.dtype}"
    return self_check.why_not(family, layer.dtype)
