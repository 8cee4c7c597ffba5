"""Runs `sparse_attention` for a layer whose indexer has chosen each query's keys.

Such a layer passes the choice twice: as `indices`, and as a mask. Stock attention reads only the mask.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

from vllm_rocm._ops.sparse.attention import SPARSE_ATTENTION
from vllm_rocm._runtime.cards import card_of
from vllm_rocm._runtime.dtypes import is_integer
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.attention.masks import is_capturing, only_hides
from vllm_rocm._transformers.attention.previous import CallSite
from vllm_rocm._transformers.layers.stock_code import has_own_forward, module_of

_MASK_BUILDER = "build_attention_mask_from_topk"

# From so many queries on, sharing the reads of keys saves more than inspecting a mask costs.
_LEAST_DENSE_QUERIES = 256

# On an H100, reading a listed key took as long as 37 to 78 of SDPA's products of one head with a key. In a small call
# the difference does not matter.
_PRODUCTS_FOR_A_READ = 32
_LEAST_SDPA_INDICES = 1 << 19


def has_stock_mask(site: CallSite, layer: nn.Module) -> bool:
    """Whether the layer is one of transformers' own, whose mask is its indices and no more."""
    builder = getattr(sys.modules[site.module_name], _MASK_BUILDER, None)
    is_stock_builder = builder is not None and module_of(builder) == masking_utils.__name__
    return is_stock_builder and site.module_name.startswith("transformers.") and not has_own_forward(layer)


def is_better_dense(q: Tensor, k: Tensor, indices: Tensor) -> bool:
    """For a prompt within the budget, whose mask is then the usual causal one."""
    if torch.compiler.is_compiling() or is_capturing(q.device):
        return False
    return q.shape[2] >= _LEAST_DENSE_QUERIES and k.shape[2] <= indices.shape[2]


def require_no_faster_sdpa(q: Tensor, k: Tensor, indices: Tensor) -> None:
    """Queries share no reads in our kernel, and where each head has its own keys, as in DeepSeek's, nor do heads."""
    _, heads, queries, _ = q.shape
    _, kv_heads, keys, _ = k.shape
    listed = min(indices.shape[2], keys)
    if torch.compiler.is_compiling() or queries * listed < _LEAST_SDPA_INDICES:
        return
    # Without a matrix unit, torch has no fused attention.
    if heads // kv_heads * keys < _PRODUCTS_FOR_A_READ * listed and card_of(q).arch.has_matrix:
        raise UnsupportedError("masked SDPA is faster for a long prompt whose heads share few keys")


def require_indices(q: Tensor, indices: Any) -> None:
    is_listed = isinstance(indices, Tensor) and is_integer(indices.dtype) and indices.device == q.device
    if not is_listed or indices.shape[:-1] != (q.shape[0], q.shape[2]):
        raise UnsupportedError("the indices are not integers of [batch, queries, chosen keys]")


def require_same_choice(indices: Tensor, mask: Tensor, keys: int) -> None:
    """For a mask that anyone may have made. This waits for the device."""
    if torch.compiler.is_compiling() or is_capturing(mask.device):
        raise UnsupportedError("this mask can't be compared with the indices while compiling or capturing a graph")
    batch, queries, _ = indices.shape
    if mask.shape != (batch, 1, queries, keys):
        raise UnsupportedError("the mask is not one of [batch, 1, queries, keys]")
    if mask.dtype != torch.bool and not only_hides(mask):
        raise UnsupportedError("the mask adds a bias")
    visible = (mask if mask.dtype == torch.bool else mask == 0)[:, 0]
    places = indices.long().where(_are_keys(indices, keys), keys)
    times = places.new_zeros(batch, queries, keys + 1, dtype=torch.int32)
    times.scatter_add_(2, places, torch.ones_like(places, dtype=torch.int32))
    if not torch.equal(times[..., :keys], visible.int()):
        raise UnsupportedError("the indices do not name the mask's keys once each")


def blind_queries(indices: Tensor, keys: int) -> Tensor:
    """[batch * queries], which marks those that see no key."""
    return ~_are_keys(indices, keys).any(-1).flatten()


def attend_to_indices(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """From [batch, heads, tokens, head size] to [batch * tokens, heads, head size]."""
    packed = q.transpose(1, 2).flatten(0, 1)
    caches = ((cache if cache.stride(3) == 1 else cache.contiguous()).transpose(1, 2) for cache in (k, v))
    out = q.new_empty(*packed.shape[:2], v.shape[3])
    no_counters = q.new_empty(0, dtype=torch.int32)
    SPARSE_ATTENTION(
        out, packed, *caches, indices.flatten(0, 1), None, None, scale, softcap or 0.0, sinks, None, no_counters
    )
    return out


def _are_keys(indices: Tensor, keys: int) -> Tensor:
    return (indices >= 0) & (indices < keys)
