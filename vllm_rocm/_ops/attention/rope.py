"""Attention from a layer's first projection on: the norms of q, k and v, RoPE, the cache write and any gate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention import int8_rows, reference
from vllm_rocm._ops.attention.kv_cache import BLOCK_SIZE, cache_layout, cache_signature, random_caches
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_kernel_floats, with_adjacent_elements, with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("rope_attention", "a step also normalises q and k, rotates them and writes the cache"))
_PROMPT = Decision(Route("rope_attention", "a launch before attention normalises, rotates and caches a prompt"))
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
    *_, k_cache, v_cache, table, _, _, _, window, softcap, _, counters, starts, _, _, _, lists, _ = rest
    tokens, heads, _ = q.shape
    sequences, blocks = table.shape
    bounds = tokens // max(sequences, 1) if starts is None else tokens, blocks * k_cache.shape[1], blocks
    scale_bytes = int8_rows.SCALE_BYTES if k_cache.dtype == torch.int8 else 0
    cache = cache_layout(cache_signature(k_cache, v_cache), scale_bytes)
    preparer = _plan.Preparer.DECODE if starts is None else _plan.Preparer.OWN_LAUNCH
    problem = _plan.AttentionProblem(
        q.dtype, cache, heads, sequences, tokens, *bounds, window, softcap, len(counters), preparer
    )
    return problem if lists is None else _plan.with_lists(problem, lists.shape[-1])


class RopeAttention(Op):
    """`q`, `k`, `v` and `gate` are `[tokens, heads, head size]`. The caches have their dtype, or hold `int8_rows`.

    Without `cu_seqlens_q` the call is a step, in which every sequence has the same few tokens. With it, the rows behind
    the last sequence are left unwritten. Without `causal` a token sees later ones too, and the window hides only
    earlier ones.

    A token's `angles` are fp32: the cosines of its rotated pairs, and then their sines. A slot in the cache must be
    where the table has that token. `seq_lens` counts the new tokens, and a `window` or `softcap` of 0 is none.
    Without `k` and `v`, the cache has the tokens already. The norm of v has no weight. `q_scales` is fp32
    `[tokens, 1]`.

    With `lists`, a token sees only the first `list_lengths` slots of its own row. Where the table is no wider than the
    lists, they must hold all that the tokens can see, and are not read. If a token's own slot is listed, it is last.
    A list and the table must both ascend.
    """

    name = "rope_attention"
    category = "fused"
    mutates = ("k_cache", "v_cache", "counters")
    raw_ops = (RawOp(name, _empty_result, is_public=False),)

    def reference(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, gate: Tensor | None, angles: Tensor, interleaved: bool,
        q_weight: Tensor | None, k_weight: Tensor | None, eps: float, offset: float, k_cache: Tensor, v_cache: Tensor,
        block_table: Tensor, slots: Tensor, seq_lens: Tensor, scale: float, window: int, softcap: float,
        sinks: Tensor | None, counters: Tensor, cu_seqlens_q: Tensor | None, causal: bool, normalizes_v: bool,
        q_scales: Tensor | None, lists: Tensor | None, list_lengths: Tensor | None,
    ) -> Tensor:  # fmt: skip
        def prepared(x: Tensor, weight: Tensor | None, scales: Tensor | None = None) -> Tensor:
            x = x.float()
            if weight is not None:
                x, _ = NORM.reference(x, None, weight, eps, offset, 0, False)
            return rotated(x if scales is None else x * scales[:, None], angles, interleaved).to(q.dtype)

        is_int8 = k_cache.dtype == torch.int8
        if v is not None and normalizes_v:
            v, _ = NORM.reference(v, None, None, eps, 0.0, 0, False)
        for cache, heads in () if k is None or v is None else ((k_cache, prepared(k, k_weight)), (v_cache, v)):
            is_inside = (slots >= 0) & (slots < len(cache) * cache.shape[1])
            places = slots[is_inside].long()
            rows = int8_rows.encoded(heads) if is_int8 else heads.to(cache.dtype)
            cache[places // cache.shape[1], places % cache.shape[1]] = rows[is_inside]
        keys, values = (int8_rows.decoded(cache, q.dtype) if is_int8 else cache for cache in (k_cache, v_cache))
        if lists is not None and list_lengths is not None and lists.shape[1] < block_table.shape[1]:
            block_table, seq_lens, cu_seqlens_q = lists, list_lengths, None
        if cu_seqlens_q is None:
            cu_seqlens_q = len(q) // max(len(block_table), 1) * torch.arange(len(block_table) + 1)
        options: Arguments = scale, causal, window, softcap, sinks, None, None
        out = q.new_zeros(q.shape, dtype=torch.float32)
        sequences = block_table, cu_seqlens_q, seq_lens
        reference.attend_in_window(out, prepared(q, q_weight, q_scales), keys, values, *sequences, *options)
        return (out if gate is None else out * gate.float().sigmoid()).to(q.dtype)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = _plan.rope_attention_unsupported(_problem(*arguments))
        *_, starts, _, _, _, _, _ = arguments
        return to_torch(reason) if reason else _KERNEL if starts is None else _PROMPT

    def launch(self, decision: Decision, *arguments: Any) -> Tensor:
        q, k, v, gate, angles, *rest, sinks, counters, starts, causal, normalizes_v, q_scales, lists, counts = arguments
        q, k, v, angles = (each if each is None else with_adjacent_elements(each) for each in (q, k, v, angles))
        gate = gate if gate is None else with_aligned_rows(gate)
        sinks = sinks if sinks is None else as_kernel_floats(sinks)
        last = counters, starts, causal, normalizes_v, q_scales, lists, counts
        return _rope_attention(q, k, v, gate, angles, *rest, sinks, *last)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return _plan.attention_launches(card.arch, _problem(*arguments))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """Of two sequences, the longer one is split in a step."""
        for head, turning, queries in ((128, 128, 1), (256, 64, 1), (96, 72, 2), (96, 72, 3), (512, 512, 1)):
            yield _sample(dtype, head, turning, [queries] * 2, is_step=True)
        for head, turning in ((64, 64), (96, 72), (256, 64)):
            yield _sample(dtype, head, turning, [37, 2], is_step=False)
        yield _sample(dtype, 128, 2, [1, 1], is_step=True, is_int8=True)
        yield _sample(dtype, 40, 2, [37, 2], is_step=False, is_int8=True)


def _sample(
    dtype: torch.dtype, head: int, turning: int, queries: list[int], *, is_step: bool, is_int8: bool = False
) -> Arguments:
    is_gated = head == 256
    has_options = head == 96
    tokens = sum(queries)
    q, k, v, gate = (random(tokens, heads, head, dtype=dtype) for heads in (4, 2, 2, 4))
    # A key that is rounded in another way could get other codes, so those of an int8 cache stay as they are.
    angles = torch.tensor([1.0, 0.0]).repeat(tokens, 1) if is_int8 else random_angles(tokens, turning)
    weights = (None if has_options or is_int8 else random(head, dtype=dtype) for _ in range(2))
    caches = random_caches(2 * 7 * BLOCK_SIZE, 2, head, dtype)
    if is_int8:
        caches = [int8_rows.encoded(cache).flatten(0, 1)[:, None] for cache in caches]
    blocks, size = caches[0].shape[:2]
    table = torch.randperm(blocks, dtype=torch.int32).view(2, -1)
    lengths = [100, 7]
    positions = (torch.arange(length - count, length) for length, count in zip(lengths, queries, strict=True))
    slots = [row[at // size] * size + at % size for row, at in zip(table, positions, strict=True)]
    options = (70, 2.0, torch.randn(4)) if has_options else (0, 0.0, None)
    starts = None if is_step else torch.tensor([0, queries[0], tokens], dtype=torch.int32)
    return (
        *(q, k, v, gate if is_gated else None, angles, is_gated, *weights, 1e-6, float(is_gated)),
        *caches,
        *(table, torch.cat(slots).int(), torch.tensor(lengths).int(), 0.25 * head**-0.5, *options),
        *(new_counters("cpu"), starts, is_step or not has_options),
        *(head in (96, 512), 1 + torch.rand(tokens, 1) if has_options else None, None, None),
    )


ROPE_ATTENTION = register(RopeAttention())
