"""What lies between an indexer's projection and its scores: the norm and RoPE of its queries, and its two caches."""

import itertools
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

_KERNEL = Decision(Route("index_tokens", "one launch for the index queries, the raw keys and the blocks' keys"))
_index_tokens = PRIVATE.index_tokens.default


def _empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    sequences, positions = (q.new_empty(q.shape[0], dtype=torch.int32) for _ in range(2))
    return q.new_empty(q.shape), sequences, positions


def _problem(q: Tensor, *rest: Any) -> _plan.IndexerProblem:
    tokens, heads, head = q.shape
    return _plan.IndexerProblem(q.dtype, tokens, heads, head, rest[-1])


class IndexTokens(Op):
    """Returns the normalised and rotated `q`, and each token's sequence and position. Those are -1 for a spare row.

    `q` is `[tokens, heads, head size]`, and `k` is `[tokens, head size]`. `angles` and the batch are as `RopeAttention`
    takes them, with blocks of one token and a head's two halves as its pairs.

    `index_rows` is `[slots, 1, 1, head size + angles]`, and gets each token's raw key and angles. `block_keys` is
    `[sequences, blocks, head size]`. A token that completes a block writes its key: the mean of the raw keys, rounded,
    normalised, and rotated by the rounded angles of the first. Both are addressed by position, so tokens that are taken
    back leave nothing to undo.
    """

    name = "index_tokens"
    category = "fused"
    mutates = ("index_rows", "block_keys")
    raw_ops = (RawOp(name, _empty_results, is_public=False),)

    def reference(
        self, q: Tensor, k: Tensor, angles: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, offset: float,
        index_rows: Tensor, block_keys: Tensor, block_table: Tensor, slots: Tensor, cu_seqlens_q: Tensor,
        seq_lens: Tensor, block_size: int,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        def prepared(x: Tensor, weight: Tensor, turns: Tensor) -> Tensor:
            normed, _ = NORM.reference(x.float(), None, weight, eps, offset, 0, False)
            return rotated(normed, turns.float(), False).to(q.dtype)

        head = k.shape[1]
        cache = index_rows[:, 0, 0]
        new_rows = torch.cat([k, angles.to(k.dtype)], 1)
        sequences, positions = (q.new_full((len(q),), -1, dtype=torch.int32) for _ in range(2))
        token_ranges = itertools.pairwise(cu_seqlens_q.clamp(0, len(q)).tolist())
        lengths = seq_lens.clamp(0, block_table.shape[1]).tolist()
        for sequence, ((begin, end), length) in enumerate(zip(token_ranges, lengths, strict=True)):
            begin = min(max(begin, end - length), end)
            first = length - (end - begin)
            sequences[begin:end] = sequence
            positions[begin:end] = torch.arange(first, length)
            block = first // block_size
            count = min(length // block_size, block_keys.shape[1]) - block
            if count > 0:
                earlier = _rows_at(cache, block_table[sequence, block * block_size : first])
                rows = torch.cat([earlier, new_rows[begin:end]])[: count * block_size].unflatten(0, (count, -1))
                means = rows[..., :head].float().mean(1, keepdim=True).to(k.dtype)
                block_keys[sequence, block : block + count] = prepared(means, k_weight, rows[:, 0, head:])[:, 0]
        is_inside = (slots >= 0) & (slots < len(cache))
        cache[slots[is_inside].long()] = new_rows[is_inside]
        return prepared(q, q_weight, angles), sequences, positions

    def fake(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        return _empty_results(*arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = _plan.indexer_unsupported(_problem(*arguments))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, q: Tensor, k: Tensor, angles: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        return _index_tokens(*map(with_adjacent_elements, (q, k, angles)), *rest)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.indexer_launch(card.arch, _problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """One sequence has a prompt that starts within a block, one has a token, and the last row is spare."""
        for head, turning, block_size in ((128, 64, 4), (200, 200, 3)):
            q = random(13, 2, head, dtype=dtype)
            k = random(13, head, dtype=dtype)
            weights = (random(head, dtype=dtype) for _ in range(2))
            rows = torch.cat([random(32, head, dtype=dtype), random_angles(32, turning).to(dtype)], 1)
            caches = rows[:, None, None], random(2, 5, head, dtype=dtype)
            table = torch.randperm(32, dtype=torch.int32).view(2, 16)
            slots = torch.cat([table[0, 2:13], table[1, 11:12], torch.tensor([-1])]).int()
            batch = table, slots, torch.tensor([0, 11, 12]).int(), torch.tensor([13, 12]).int()
            yield q, k, random_angles(13, turning), *weights, 1e-6, 1.0, *caches, *batch, block_size


def _rows_at(cache: Tensor, slots: Tensor) -> Tensor:
    """A slot outside the cache reads as zeros."""
    is_inside = (slots >= 0) & (slots < len(cache))
    rows = cache.new_zeros(len(slots), cache.shape[1])
    rows[is_inside] = cache[slots[is_inside].long()]
    return rows


INDEX_TOKENS = register(IndexTokens())
