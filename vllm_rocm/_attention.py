"""Paged attention, and filling its cache."""

import math
import operator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from vllm_rocm import _attention_reference as reference
from vllm_rocm import _plan
from vllm_rocm._cards import find_arch
from vllm_rocm._eligibility import HALVES, card_for, compiles_as_op, dtype_name
from vllm_rocm._layout import aligned_copy, has_aligned_rows
from vllm_rocm._ops import PRIVATE
from vllm_rocm._tracing import TORCH, Route, record

HEAD_SIZES = (64, 128, 256)
FP8S = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)

_MOST_SOFTCAP = 1000
_ATTENTION = Route("paged_flash_attention", "prefill and decode in one call")
_WRITE = Route("write_kv_cache", "any head size")
_attention, _write = PRIVATE.paged_flash_attention.default, PRIVATE.write_kv_cache.default


@dataclass(frozen=True)
class AttentionPlan:
    """A prefill workgroup: `rows` query heads of tokens meet `keys` keys at a time."""

    kernel: str
    rows: int
    keys: int
    k_buffers: int
    threads: int
    lds_bytes: int


def plan_attention(
    arch: str, head_dim: int, dtype: torch.dtype, kv_dtype: torch.dtype | None = None, lds_limit: int | None = None
) -> AttentionPlan:
    """The best prefill plan within `lds_limit`, or the arch's LDS. Needs no GPU. A ValueError says why none fits."""
    if dtype not in HALVES or kv_dtype not in (None, dtype, *FP8S):
        raise ValueError(
            f"attention takes float16 or bfloat16, with a cache of the same or of e4m3; got {dtype} and {kv_dtype}"
        )
    found = find_arch(arch)
    limit = found.lds_bytes if lds_limit is None else operator.index(lds_limit)
    tile = _plan.fit_attention(found, head_dim, limit)
    kernel = _plan.prefill_kernel(dtype_name(dtype), kv_dtype in FP8S, head_dim, tile.keys)
    return AttentionPlan(kernel, tile.rows, tile.keys, tile.k_buffers, tile.waves * found.wave, tile.lds_bytes)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attention of packed queries `[tokens, heads, head size]` over a paged cache. See docs/attention.md."""
    if window is not None and window < 1:
        raise ValueError(f"paged_attention: window is {window}; it takes a positive count, or None")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"paged_attention: softcap is {softcap}; it takes a positive number, or None")
    if q.dim() != 3:
        raise ValueError(f"paged_attention: q has shape {list(q.shape)}; it takes [tokens, heads, head size]")
    scale = q.shape[2] ** -0.5 if scale is None else scale
    out = q.new_empty(q.shape) if out is None else out
    arguments = (
        out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, max_seqlen_q, max_seqlen_k,
        scale, causal, window or 0, softcap or 0.0, sinks, _on_device(k_scale, q), _on_device(v_scale, q),
    )  # fmt: skip
    opaque = torch.compiler.is_compiling() and compiles_as_op(q, k_cache, v_cache, sinks)
    (torch.ops.vllm_rocm.paged_attention if opaque else _attend)(*arguments)
    return out


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Stores token t of `k` and `v` at `slot_mapping[t]`, skipping slots outside the cache. fp8 saturates."""
    opaque = torch.compiler.is_compiling() and compiles_as_op(k, v, k_cache, v_cache)
    store = torch.ops.vllm_rocm.write_kv_cache if opaque else _store
    store(k, v, k_cache, v_cache, slot_mapping, _on_device(k_scale, k), _on_device(v_scale, k))


def _on_device(scale: Tensor | float | None, like: Tensor) -> Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return scale
    return like.new_full((), scale, dtype=torch.float32)


def _attend(
    out: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    options = scale, causal, window, softcap, None if sinks is None else sinks.contiguous(), k_scale, v_scale
    card = card_for(q, k_cache, v_cache, sinks)
    if not isinstance(card, str) and not all(_is_readable(cache) for cache in (k_cache, v_cache)):
        card = "the cache's rows do not start at multiples of 8 elements"
    if not isinstance(card, str) and softcap > _MOST_SOFTCAP:
        card = f"the kernel's tanh is too coarse for a softcap above {_MOST_SOFTCAP}"
    if isinstance(card, str):
        reference.check_attention(out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens)
        record(Route(TORCH, card))
        reference.attend(out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, *options)
        return
    if not has_aligned_rows(q, 16):
        q = aligned_copy(q)
    direct = out.shape != q.shape or (has_aligned_rows(out, 4) and out.data_ptr() != q.data_ptr())
    target = out if direct else aligned_copy(out)
    indices = block_table, cu_seqlens_q, seq_lens
    indices_as_read = (t if t.dim() and t.stride(-1) == 1 else t.contiguous() for t in indices)
    _attention(target, q, k_cache, v_cache, *indices_as_read, max_seqlen_q, max_seqlen_k, *options, 0)
    increment_version(target)  # So that autograd notices, if it had saved it.
    record(_ATTENTION)
    if not direct:
        out.copy_(target)


def _is_readable(cache: Tensor) -> bool:
    """A cache is too large to copy. What else may be wrong with it is for the op to say."""
    return (
        cache.dim() != 4
        or cache.stride(3) != 1
        or cache.shape[3] not in HEAD_SIZES
        or has_aligned_rows(cache, 8 * cache.element_size())
    )


def _store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    card = card_for(k, v, k_cache, v_cache)
    if isinstance(card, str):
        reference.check_store(k, v, k_cache, v_cache, slots)
        record(Route(TORCH, card))
        reference.store(k, k_cache, slots, k_scale)
        reference.store(v, v_cache, slots, v_scale)
        return
    k, v = (t if t.dim() and t.stride(-1) == 1 else t.contiguous() for t in (k, v))
    _write(k, v, k_cache, v_cache, slots.contiguous(), k_scale, v_scale)
    increment_version((k_cache, v_cache))
    record(_WRITE)


torch.library.custom_op("vllm_rocm::paged_attention", _attend, mutates_args=("out",))
torch.library.custom_op("vllm_rocm::write_kv_cache", _store, mutates_args=("k_cache", "v_cache"))
