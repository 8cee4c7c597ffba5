"""Runs `paged_attention` on transformers' keys and values, where they lie."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._ops.attention.paged import paged_attention


class BlockTable(NamedTuple):
    """A [batch, heads, keys, head size] cache as a paged one: a block for each row of the batch, or for each key."""

    table: Tensor
    starts: Tensor
    lengths: Tensor
    block_per_key: bool = False
    window: int = 0
    causal: bool = True


def attend(
    q: Tensor, k: Tensor, v: Tensor, pages: BlockTable, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """From [batch, heads, tokens, head size] to [batch * tokens, heads, head size]."""
    run = torch.ops.vllm_rocm.attend_over_pages if torch.compiler.is_compiling() else _attend
    return run(q, k, v, *pages, scale, softcap, sinks)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    block_per_key: bool,
    window: int,
    causal: bool,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    k_cache, v_cache = (_key_blocks(t) if block_per_key else _row_blocks(t) for t in (k, v))
    packed = q.transpose(1, 2).flatten(0, 1)
    return paged_attention(
        packed, k_cache, v_cache, table, starts, lengths, q.shape[2], k.shape[2],
        scale=scale, causal=causal, window=window or None, softcap=softcap, sinks=sinks,
    )  # fmt: skip


def _row_blocks(cache: Tensor) -> Tensor:
    return (cache if cache.stride(3) == 1 else cache.contiguous()).transpose(1, 2)


def _key_blocks(cache: Tensor) -> Tensor:
    """A view in which key j of row b is block b * heads * keys + j."""
    batch, heads, keys, size = cache.shape
    blocks = ((batch - 1) * heads + 1) * keys
    return cache.contiguous().as_strided((blocks, 1, heads, size), (size, size, keys * size, 1))


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0] * q.shape[2], q.shape[1], v.shape[3])


# Opaque, because the views above depend on strides that the compiler is free to choose.
torch.library.custom_op("vllm_rocm::attend_over_pages", _attend, mutates_args=()).register_fake(_fake)
