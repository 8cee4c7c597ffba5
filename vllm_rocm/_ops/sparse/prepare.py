"""What lies between a sparse layer's projections and its choice of blocks, for vLLM's paged caches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.rope import random_angles, rotated
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import with_adjacent_elements
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("prepare_sparse", "one launch normalises and rotates every head, and writes the caches"))
_prepare_sparse = PRIVATE.prepare_sparse.default
_AXES = 3


def _empty_results(q: Tensor, k: Tensor, v: Tensor, index_q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), index_q.new_empty(index_q.shape)


def _problem(q: Tensor, k: Tensor, v: Tensor, index_q: Tensor, *rest: Any) -> _plan.PrepareProblem:
    tokens, heads, head = q.shape
    index = _plan.IndexerProblem(q.dtype, tokens, index_q.shape[1], index_q.shape[2], rest[-1])
    return _plan.PrepareProblem(index, heads, k.shape[1], head)


def _store(cache: Tensor, slots: Tensor, heads: Tensor) -> None:
    is_inside = (slots >= 0) & (slots < len(cache) * cache.shape[1])
    cache[slots[is_inside] // cache.shape[1], slots[is_inside] % cache.shape[1]] = heads[is_inside]


def _in_blocks(ring: Tensor, new: Tensor, start: int, block_size: int) -> Tensor:
    """The blocks that a sequence's new rows complete, from place `start` on. The latest rows then enter its ring."""
    places = torch.arange(start - start % block_size, start + len(new), device=new.device)
    rows = torch.cat([ring[places[: start % block_size] % len(ring)], new])
    latest = min(len(ring), len(new))
    ring[places[-latest:] % len(ring)] = new[-latest:]
    return rows[: len(rows) // block_size * block_size].unflatten(0, (-1, block_size))


class PrepareSparse(Op):
    """Returns `q` and `index_q`, normalised and rotated. It does the same to the keys, and writes the four caches.

    The five inputs are `[tokens, heads, head size]`, and `index_k` has one head. The caches are `[pages, page size,
    heads, head size]`. A slot outside its cache is skipped.

    A row of `angles` has the cosines of a head's first pairs and then their sines. `positions` is `[3, tokens]`, and is
    clamped to those rows. The pairs take the three axes in turn, until the second and the third have had their number.

    `sequences` and `places` say where each token stands, and a negative place is padding. A token that completes a
    block writes its key: the mean of the raw keys, rounded, normalised, and rotated at the first one's positions.

    Each sequence keeps its latest raw keys in the page of `rings` that `ring_table` names, at their places modulo the
    page size. Page 0 is padding, and reads as zeros. Rows that are 12 elements longer than the key also hold its
    positions. Without those, a block is rotated at its first place.
    """

    name = "prepare_sparse"
    category = "fused"
    mutates = ("k_cache", "v_cache", "block_keys", "rings")
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, q: Tensor, k: Tensor, v: Tensor, index_q: Tensor, index_k: Tensor, q_weight: Tensor, k_weight: Tensor,
        index_q_weight: Tensor, index_k_weight: Tensor, eps: float, offset: float, angles: Tensor, positions: Tensor,
        second_axis_pairs: int, third_axis_pairs: int, k_cache: Tensor, v_cache: Tensor, kv_slots: Tensor,
        block_keys: Tensor, block_slots: Tensor, rings: Tensor, ring_table: Tensor, sequences: Tensor, places: Tensor,
        cu_seqlens_q: Tensor, block_size: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        pairs = torch.arange(angles.shape[1] // 2, device=q.device)
        shares = pairs.new_tensor([0, second_axis_pairs, third_axis_pairs])
        axes = (pairs % _AXES * (pairs // _AXES < shares[pairs % _AXES])).repeat(2)

        def prepared(x: Tensor, weight: Tensor, at: Tensor) -> Tensor:
            normed, _ = NORM.reference(x.float(), None, weight, eps, offset, 0, False)
            return rotated(normed, angles.gather(0, at[:, axes].clamp(0, len(angles) - 1)).float(), False).to(q.dtype)

        _store(k_cache, kv_slots, prepared(k, k_weight, positions.T))
        _store(v_cache, kv_slots, v)
        head = index_k.shape[2]
        holds_positions = rings.shape[3] > head
        bounds = cu_seqlens_q.clamp(0, len(q)).tolist()
        for first, end, page in zip(bounds, bounds[1:], ring_table.tolist(), strict=False):
            if first >= end or (start := int(places[first])) < 0:
                continue
            ring = rings[page, :, 0] if 0 < page < len(rings) else rings.new_zeros(rings.shape[1::2])
            keys = _in_blocks(ring[:, :head], index_k[first:end, 0], start, block_size)
            firsts = start - start % block_size + block_size * torch.arange(len(keys), device=q.device)
            at = firsts[:, None].expand(-1, _AXES)
            if holds_positions:
                at = _in_blocks(ring[:, head:].view(torch.int64), positions.T[first:end], start, block_size)[:, 0]
            means = keys.float().mean(1, keepdim=True).to(q.dtype)
            slots = block_slots[first + firsts + block_size - 1 - start]
            _store(block_keys, slots, prepared(means, index_k_weight, at))
        return prepared(q, q_weight, positions.T), prepared(index_q, index_q_weight, positions.T)

    def fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return _empty_results(*arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = _plan.prepare_unsupported(_problem(*arguments))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> tuple[Tensor, Tensor]:
        heads, options, positions, rest = arguments[:5], arguments[5:12], arguments[12], arguments[13:]
        return _prepare_sparse(*map(with_adjacent_elements, heads), *options, with_adjacent_elements(positions), *rest)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.prepare_launch(card.arch, _problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """One sequence has a prompt that starts within a block, one has a token, and the last row is padding."""
        for head, index_head, turning in ((256, 128, 64), (72, 200, 72)):
            sizes = (2, head), (1, head), (1, head), (2, index_head), (1, index_head)
            heads = (random(13, *size, dtype=dtype) for size in sizes)
            weights = (random(size, dtype=dtype) for size in (head, head, index_head, index_head))
            rotation = random_angles(16, turning).to(dtype), torch.randint(16, (_AXES, 13)), 11, 10
            places = torch.tensor([*range(2, 13), 11, -1])
            slots = torch.randperm(13).masked_fill(places < 0, -1)
            caches = *random(2, 2, 7, 1, head, dtype=dtype), slots, random(5, 3, 1, index_head, dtype=dtype), slots
            rings = random(3, 4, 1, index_head, dtype=dtype), torch.tensor([2, 1]).int()
            batch = torch.tensor([0] * 11 + [1, 0]).int(), places, torch.tensor([0, 11, 12]).int()
            yield *heads, *weights, 1e-6, 1.0, *rotation, *caches, *rings, *batch, 4


PREPARE_SPARSE = register(PrepareSparse())
