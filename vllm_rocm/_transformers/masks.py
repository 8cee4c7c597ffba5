"""From a transformers attention mask to the keys that `paged_attention` reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._ops.attention import paged_attention


class Pages(NamedTuple):
    """A [batch, heads, keys, head size] cache as a paged one: a block for each sequence, or for each key."""

    table: Tensor
    starts: Tensor
    lengths: Tensor
    block_per_key: bool = False
    window: int = 0


def pages_for(mask: Tensor | None, known_binary: bool, like: Tensor, heads: int, keys: int) -> Pages | str:
    """The pages that give the mask's result for hidden states `like`, or why there are none.

    No mask means what it does to SDPA. `known_binary` vouches that an additive mask only hides keys, and never all.
    """
    batch, queries = like.shape[:2]
    if mask is None:
        return _whole(like, keys if queries == 1 else queries, 0)
    if mask.shape not in ((batch, 1, queries, keys), (1, 1, queries, keys)) or mask.device != like.device:
        return "the mask is not one of [batch, 1, queries, keys]"
    additive = mask.dtype != torch.bool
    if (queries > 1 or (additive and not known_binary)) and not _may_wait(mask):
        return "this mask can't be inspected while compiling or capturing a graph"
    visible = mask == 0 if additive else mask
    if additive and not known_binary and not _only_hides(mask, visible):
        return "the mask adds a bias, or hides every key from a query"
    if queries == 1:
        return _gathered(visible[:, 0, 0].expand(batch, keys), heads)

    seen = visible[0, 0, -1].nonzero()
    count = len(seen)
    end = int(seen[-1]) + 1 if len(seen) else 0
    band = torch.ones_like(visible[0, 0]).tril_(end - queries).triu_(end - queries - count + 1)
    if end < queries or not torch.equal(visible, band.expand_as(visible)):
        return "the mask has padding, or is not causal"
    return _whole(like, end, count if count < end else 0)


def _may_wait(mask: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def _only_hides(mask: Tensor, visible: Tensor) -> bool:
    if not mask.is_floating_point():
        return False
    return bool((visible | (mask <= torch.finfo(mask.dtype).min)).all() & visible.any(-1).all())


def _whole(like: Tensor, length: int, window: int) -> Pages:
    batch, queries = like.shape[:2]
    counting = torch.arange(batch + 1, dtype=torch.int32, device=like.device)
    return Pages(counting[:-1, None], counting * queries, counting.new_full((batch,), length), False, window)


def _gathered(visible: Tensor, heads: int) -> Pages:
    """Lists each sequence's visible keys, so one query can follow any mask without the host reading it."""
    batch, keys = visible.shape
    starts = torch.arange(batch + 1, dtype=torch.int32, device=visible.device)
    blocks = torch.arange(keys, dtype=torch.int32, device=visible.device).add(starts[:-1, None], alpha=heads * keys)
    ranks = visible.cumsum(1)
    table = blocks.new_zeros(batch, keys + 1).scatter_(1, ranks * visible, blocks)  # Hidden keys land in column 0.
    return Pages(table[:, 1:], starts, ranks[:, -1].int(), True)


def attend(q: Tensor, k: Tensor, v: Tensor, pages: Pages, scale: float, softcap: float | None) -> Tensor:
    """From [batch, heads, tokens, head size] to [batch * tokens, heads, head size]."""
    run = torch.ops.vllm_rocm.attend_to_pages if torch.compiler.is_compiling() else _attend
    return run(q, k, v, *pages, scale, softcap)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    block_per_key: bool,
    window: int,
    scale: float,
    softcap: float | None,
) -> Tensor:
    k_cache, v_cache = (_key_blocks(t) if block_per_key else t.transpose(1, 2) for t in (k, v))
    packed = q.transpose(1, 2).flatten(0, 1)
    return paged_attention(
        packed, k_cache, v_cache, table, starts, lengths, q.shape[2], k.shape[2],
        scale=scale, window=window or None, softcap=softcap,
    )  # fmt: skip


def _key_blocks(cache: Tensor) -> Tensor:
    """A view in which key j of sequence b is block b * heads * keys + j."""
    batch, heads, keys, size = cache.shape
    blocks = ((batch - 1) * heads + 1) * keys
    return cache.contiguous().as_strided((blocks, 1, heads, size), (size, size, keys * size, 1))


# Opaque, because the views above depend on strides that the compiler is free to choose.
_op = torch.library.custom_op("vllm_rocm::attend_to_pages", _attend, mutates_args=())


@_op.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0] * q.shape[2], q.shape[1], q.shape[3])
