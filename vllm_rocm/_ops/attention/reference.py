"""Paged attention in plain torch. It reads the lengths on the host."""

import itertools

import torch
from torch import Tensor

_MAX_SCORES_AT_ONCE = 1 << 26


def attend(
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
    """A `window` or `softcap` of 0 is none. Counts are clamped to what the tensors hold, as the kernels clamp them."""
    options = scale, causal or bool(window), window, softcap, sinks, k_scale, v_scale
    attend_in_window(out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, *options)


def attend_in_window(
    out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, cu_seqlens_q: Tensor,
    seq_lens: Tensor, scale: float, causal: bool, window: int, softcap: float, sinks: Tensor | None,
    k_scale: Tensor | None, v_scale: Tensor | None,
) -> None:  # fmt: skip
    """Here a window hides only earlier keys, and so does not imply `causal`."""
    wide = torch.promote_types(q.dtype, torch.float32)
    heads = q.shape[1]
    capacity = block_table.shape[1] * k_cache.shape[1] if len(k_cache) else 0
    token_ranges = itertools.pairwise(cu_seqlens_q.long().clamp(0, len(q)).tolist())
    lengths = seq_lens.long().clamp(0, capacity).tolist()
    for blocks, (begin, end), length in zip(block_table, token_ranges, lengths, strict=True):
        first_position = length - (end - begin)
        first_key = max(0, first_position - window + 1) if window else 0
        keys = torch.arange(first_key, max(length, first_key), device=q.device)
        k = _gather(k_cache, blocks, keys, k_scale, wide)
        v = _gather(v_cache, blocks, keys, v_scale, wide)
        step = max(1, _MAX_SCORES_AT_ONCE // max(1, heads * len(keys)))
        for first in range(begin, end, step):
            rows = slice(first, min(first + step, end))
            scores = torch.einsum("qhgd,khd->qhgk", q[rows].to(wide).unflatten(1, (k.shape[1], -1)), k) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if causal or window:
                positions = torch.arange(rows.start, rows.stop, device=q.device) - begin + first_position
                distance = (positions[:, None] - keys)[:, None, None]
                scores = scores.masked_fill(((distance < 0) & causal) | (distance >= (window or length)), -torch.inf)
            out[rows] = torch.einsum("qhgk,khd->qhgd", _softmax(scores, sinks), v).flatten(1, 2)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """One more column holds the sink. Without sinks, it takes the weight only of a row that sees no key."""
    lowest = torch.finfo(scores.dtype).min
    heads = scores.shape[1:3]
    extra = scores.new_full(heads, lowest) if sinks is None else sinks.to(scores.dtype).clamp(min=lowest).reshape(heads)
    return torch.cat([scores, extra[..., None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]


def _gather(cache: Tensor, blocks: Tensor, keys: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A block outside the cache reads as zeros."""
    numbers = blocks[keys // cache.shape[1]].long()
    inside = (numbers >= 0) & (numbers < len(cache))
    rows = cache[numbers * inside, keys % cache.shape[1]].to(dtype).masked_fill(~inside[:, None, None], 0)
    return rows * scale if scale is not None and cache.element_size() == 1 else rows
