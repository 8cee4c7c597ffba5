"""Paged attention in plain torch, for tensors that no kernel takes. It reads the lengths on the host."""

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 26


def _check_caches(name: str, tokens: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    if tokens.dim() != 3 or k_cache.dim() != 4 or k_cache.shape[3] != tokens.shape[2] or v_cache.shape != k_cache.shape:
        raise ValueError(
            f"{name}: the shapes are {list(tokens.shape)}, {list(k_cache.shape)} and {list(v_cache.shape)}; it takes "
            "[tokens, heads, head size] and two caches of [blocks, block size, KV heads, head size]"
        )
    for cache in (k_cache, v_cache):
        if cache.device != tokens.device or not cache.is_floating_point():
            raise ValueError(f"{name}: a cache is {cache.dtype} on {cache.device}; it takes floats on {tokens.device}")


def check_attention(
    out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, starts: Tensor, lengths: Tensor
) -> None:
    _check_caches("paged_attention", q, k_cache, v_cache)
    if q.shape[1] % k_cache.shape[2] or out.shape != q.shape:
        raise ValueError("paged_attention: q's heads must be a multiple of the caches', and out must have q's shape")
    if table.dim() != 2 or starts.shape != (len(table) + 1,) or lengths.shape != (len(table),):
        raise ValueError("paged_attention: block_table, cu_seqlens_q and seq_lens take [S, blocks], [S + 1] and [S]")


def check_store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    _check_caches("write_kv_cache", k, k_cache, v_cache)
    if torch.is_grad_enabled() and any(cache.is_leaf and cache.requires_grad for cache in (k_cache, v_cache)):
        raise ValueError("write_kv_cache: a cache is a leaf that requires grad, and would be changed in place")
    if v.shape != k.shape or v.device != k.device or k.shape[1] != k_cache.shape[2] or slots.shape != k.shape[:1]:
        raise ValueError(
            "write_kv_cache: k and v take one shape and device, the caches' heads, and a slot for each token"
        )


def attend(
    out: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    wide = torch.promote_types(q.dtype, torch.float32)
    heads, bounds = q.shape[1], starts.tolist()
    for blocks, begin, end, length in zip(table, bounds, bounds[1:], lengths.tolist(), strict=False):
        positions = torch.arange(length - (end - begin), length, device=q.device)
        first_key = max(0, length - (end - begin) - window + 1) if window else 0
        keys = torch.arange(first_key, max(length, first_key), device=q.device)
        k, v = (
            _gather(cache, blocks, keys, factor, wide) for cache, factor in ((k_cache, k_scale), (v_cache, v_scale))
        )
        step = max(1, _SCORES_AT_ONCE // max(1, heads * len(keys)))
        for at in range(0, end - begin, step):
            rows = slice(begin + at, min(begin + at + step, end))
            scores = torch.einsum("qhgd,khd->qhgk", q[rows].to(wide).unflatten(1, (k.shape[1], -1)), k) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if causal or window:
                distance = (positions[at : at + step, None] - keys)[:, None, None]
                scores = scores.masked_fill((distance < 0) | (distance >= (window or length)), -torch.inf)
            # One more column holds the sink. Without one it takes the weight only of a row that sees no key.
            lowest = torch.finfo(wide).min
            extra = scores.new_full((heads,), lowest) if sinks is None else sinks.to(wide).clamp(min=lowest)
            extra = extra.view(*scores.shape[1:3], 1).expand(*scores.shape[:3], 1)
            weights = torch.cat([scores, extra], -1).softmax(-1)[..., :-1]
            out[rows] = torch.einsum("qhgk,khd->qhgd", weights, v).flatten(1, 2)


def _gather(cache: Tensor, blocks: Tensor, keys: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    numbers = blocks[keys // cache.shape[1]].long()
    inside = (numbers >= 0) & (numbers < len(cache))
    rows = cache[numbers * inside, keys % cache.shape[1]].to(dtype).masked_fill(~inside[:, None, None], 0)
    return rows * scale if scale is not None and cache.element_size() == 1 else rows


def store(values: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    if cache.element_size() == 1:
        most = torch.finfo(cache.dtype).max
        values = (values.float() / (1 if scale is None else scale)).clamp(-most, most)
    inside = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    slots = slots[inside].long()
    cache[slots // cache.shape[1], slots % cache.shape[1]] = values[inside].to(cache.dtype)
