"""A step of attention from a layer's first projection on: the norms of q and k, RoPE, the cache write and any gate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention import reference
from vllm_rocm._ops.attention.kv_cache import BLOCK_SIZE, WRITE_KV_CACHE, cache_layout, cache_signature, random_caches
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_kernel_floats, with_adjacent_elements, with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("rope_attention", "decode also normalises q and k, rotates them and writes the cache"))
_rope_attention = PRIVATE.rope_attention.default


def rotated(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cosines, sines = angles[:, None].chunk(2, -1)
    turning = x[..., : angles.shape[1]]
    first, second = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    pairs = first * cosines - second * sines, second * cosines + first * sines
    turned = torch.stack(pairs, -1).flatten(-2) if interleaved else torch.cat(pairs, -1)
    return torch.cat([turned, x[..., angles.shape[1] :]], -1)


def random_angles(tokens: int, elements: int) -> Tensor:
    turns = 6 * torch.rand(tokens, elements // 2)
    return torch.cat([turns.cos(), turns.sin()], 1)


def _empty_result(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def _problem(q: Tensor, *rest: Any) -> _plan.AttentionProblem:
    *_, k_cache, v_cache, table, _, _, _, window, softcap, _, counters = rest
    tokens, heads, _ = q.shape
    sequences, blocks = table.shape
    bounds = tokens // max(sequences, 1), blocks * k_cache.shape[1], blocks
    cache = cache_layout(cache_signature(k_cache, v_cache))
    return _plan.AttentionProblem(
        q.dtype, cache, heads, sequences, tokens, *bounds, window, softcap, len(counters), True
    )


class RopeAttention(Op):
    """`q`, `k`, `v` and `gate` are `[tokens, heads, head size]`, and every sequence has the same number of tokens.

    A token's `angles` are fp32: the cosines of its rotated pairs, and then their sines. A slot in the cache must be
    where the table has that token. `seq_lens` counts the new tokens, and a `window` or `softcap` of 0 is none.
    """

    name = "rope_attention"
    category = "fused"
    mutates = ("k_cache", "v_cache", "counters")
    raw_ops = (RawOp(name, _empty_result, is_public=False),)

    def reference(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, angles: Tensor, interleaved: bool,
        q_weight: Tensor | None, k_weight: Tensor | None, eps: float, offset: float, k_cache: Tensor, v_cache: Tensor,
        block_table: Tensor, slots: Tensor, seq_lens: Tensor, scale: float, window: int, softcap: float,
        sinks: Tensor | None, counters: Tensor,
    ) -> Tensor:  # fmt: skip
        def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
            x = x.float()
            if weight is not None:
                x, _ = NORM.reference(x, None, weight, eps, offset, 0, False)
            return rotated(x, angles, interleaved).to(q.dtype)

        WRITE_KV_CACHE.reference(prepared(k, k_weight), v, k_cache, v_cache, slots, None, None)
        queries = len(q) // max(len(block_table), 1)
        sequences: Arguments = block_table, queries * torch.arange(len(block_table) + 1), seq_lens, queries, 0
        options: Arguments = scale, True, window, softcap, sinks, None, None
        out = q.new_zeros(q.shape, dtype=torch.float32)
        reference.attend(out, prepared(q, q_weight), k_cache, v_cache, *sequences, *options)
        return (out if gate is None else out * gate.float().sigmoid()).to(q.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = _plan.rope_attention_unsupported(_problem(*arguments))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> Tensor:
        q, k, v, gate, angles, *rest, sinks, counters = arguments
        q, k, v, angles = map(with_adjacent_elements, (q, k, v, angles))
        gate = gate if gate is None else with_aligned_rows(gate)
        sinks = sinks if sinks is None else as_kernel_floats(sinks)
        return _rope_attention(q, k, v, gate, angles, *rest, sinks, counters)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return _plan.attention_launches(card.arch, _problem(*arguments))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """Of two sequences, the longer one is split."""
        for head, turning, queries in ((128, 128, 1), (256, 64, 1), (96, 72, 3)):
            is_gated = head == 256
            q, k, v, gate = (random(2 * queries, heads, head, dtype=dtype) for heads in (4, 2, 2, 4))
            rotation = random_angles(2 * queries, turning), is_gated
            weights = (random(head, dtype=dtype) if queries == 1 else None for _ in range(2))
            caches = random_caches(2 * 7 * BLOCK_SIZE, 2, head, dtype)
            table = torch.randperm(2 * 7, dtype=torch.int32).view(2, 7)
            lengths = torch.tensor([100, 7], dtype=torch.int32)
            positions = lengths[:, None] - queries + torch.arange(queries)
            slots = table.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE
            options = (0, 0.0, None) if queries == 1 else (70, 2.0, torch.randn(4))
            yield (
                *(q, k, v, gate if is_gated else None, *rotation, *weights, 1e-6, float(is_gated)),
                *(*caches, table, slots.flatten().int(), lengths, 0.25 * head**-0.5, *options, new_counters("cpu")),
            )


ROPE_ATTENTION = register(RopeAttention())
