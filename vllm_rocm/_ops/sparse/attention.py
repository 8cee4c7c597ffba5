"""Attention in which each query sees only the tokens of its own list.

One launch turns the lists into block tables. Each query is then a sequence of the decode kernel, over a view of the
caches whose blocks are single tokens.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention import reference
from vllm_rocm._ops.attention.kv_cache import check_caches, check_tensor, random_caches
from vllm_rocm._ops.attention.paged import PAGED_ATTENTION
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_int32, with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.sparse.pages import check_table, paged_rows
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.errors import ArgumentError
from vllm_rocm._runtime.trace import TORCH, Route

_MAX_GATHERED_ELEMENTS = 1 << 25

_KERNELS = Decision(Route("sparse_attention", "each query decodes over its own list of tokens"))
_list_slots = PRIVATE.list_slots.default
_merging_attention = PRIVATE.merging_attention.default


class _TokenBlocks(NamedTuple):
    """The caches with a block for each token, whose number is page * page_step + offset * token_step."""

    k: Tensor
    v: Tensor
    page_step: int
    token_step: int


def _steps_of(cache: Tensor) -> tuple[int, int, int]:
    """The two steps, and the elements in one."""
    page_stride, token_stride = (cache.stride(dim) if cache.shape[dim] > 1 else 0 for dim in (0, 1))
    unit = math.gcd(page_stride, token_stride) or 1
    return page_stride // unit, token_stride // unit, unit


def _token_blocks(k_cache: Tensor, v_cache: Tensor, *, plans_only: bool = False) -> _TokenBlocks:
    """One table serves both caches, so those whose strides are not in proportion are copied."""
    if _steps_of(k_cache)[:2] != _steps_of(v_cache)[:2]:
        k_cache, v_cache = (
            cache.new_empty(cache.shape, device="meta") if plans_only else cache.contiguous()
            for cache in (k_cache, v_cache)
        )
    pages, size, *_ = k_cache.shape
    page_step, token_step, _ = _steps_of(k_cache)
    blocks = (pages - 1) * page_step + (size - 1) * token_step + 1 if pages and size else 0
    k, v = (
        cache.as_strided((blocks, 1, *cache.shape[2:]), (_steps_of(cache)[2], 0, *cache.stride()[2:]))
        for cache in (k_cache, v_cache)
    )
    return _TokenBlocks(k, v, page_step, token_step)


def _paged_call(
    out: Tensor, q: Tensor, blocks: _TokenBlocks, tables: Arguments, scale: float, softcap: float, sinks: Tensor | None
) -> Arguments:
    """The arguments of `PagedAttention`. `tables` are those that `list_slots` returns."""
    return out, q, blocks.k, blocks.v, *tables, 1, tables[0].shape[1], scale, True, 0, softcap, sinks, None, None


def _planned_call(out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Arguments:
    indices, _, _, *options, _, _ = rest
    return _paged_call(out, q, _token_blocks(k_cache, v_cache, plans_only=True), (indices, None, None), *options)


def _empty_tables(indices: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    queries = indices.shape[0]
    return indices.new_empty(indices.shape), indices.new_empty(queries + 1), indices.new_empty(queries)


class SparseAttention(Op):
    """`out`, `q`, the caches and the options are as `PagedAttention` takes them. An fp8 cache has no scales.

    A row of `indices` has the positions that its query sees, in any order and each once. An entry that names no token
    of the cache, such as -1, is skipped, and a query that sees none gets zeros. Without a `block_table`, page s is the
    only one of sequence s. Without `sequences`, each has the same number of adjacent queries. The result is multiplied
    by sigmoid(gate), if there is one.
    """

    name = "sparse_attention"
    category = "attention"
    mutates = ("out", "counters")
    raw_ops = (RawOp("list_slots", _empty_tables, is_public=False),)

    def reference(
        self, out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor, block_table: Tensor | None,
        sequences: Tensor | None, scale: float, softcap: float, sinks: Tensor | None, gate: Tensor | None,
        counters: Tensor,
    ) -> None:  # fmt: skip
        if sequences is None:
            sequence_count = len(k_cache if block_table is None else block_table)
            sequences = torch.arange(len(q), device=q.device) * sequence_count // max(len(q), 1)
        wide = torch.promote_types(q.dtype, torch.float32)
        step = max(_MAX_GATHERED_ELEMENTS // max(indices.shape[1] * math.prod(k_cache.shape[2:]), 1), 1)
        for first in range(0, len(q), step):
            rows = slice(first, first + step)
            (k, exists), (v, _) = (
                paged_rows(cache, block_table, sequences[rows, None], indices[rows]) for cache in (k_cache, v_cache)
            )
            # The gathered rows are a cache with a block for each entry, and a table lists the ones that exist.
            numbers = torch.arange(len(k) + 1, device=q.device)
            table = (~exists).byte().argsort(dim=1, stable=True) + numbers[:-1, None] * indices.shape[1]
            k, v = (each.flatten(0, 1)[:, None] for each in (k, v))
            result = out.new_empty(out[rows].shape, dtype=wide)
            options: Arguments = scale, False, 0, softcap, sinks, None, None
            reference.attend_in_window(result, q[rows], k, v, table, numbers, exists.sum(1), *options)
            out[rows] = result if gate is None else result * gate[rows].to(wide).sigmoid()

    def validate(self, out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> None:
        indices, block_table, sequences, scale, softcap, sinks, gate, _ = rest
        name = self.name
        check_caches(name, "q", q, k_cache, v_cache)
        check_tensor(name, "q", q, q.shape, q, floats=True)
        queries, heads, _ = q.shape
        if heads == 0 or heads % k_cache.shape[2]:
            raise ArgumentError(f"{name}: q has {heads} heads; expected a multiple of the caches' {k_cache.shape[2]}")
        check_table(name, "indices", indices, q, queries)
        check_table(name, "block_table", block_table, q)
        count = (k_cache if block_table is None else block_table).shape[0]
        if sequences is not None:
            check_tensor(name, "sequences", sequences, (queries,), q, integers=True)
        elif count == 0 or queries % count:
            raise ArgumentError(f"{name}: q has {queries} queries; expected the same number in {count} sequences")
        check_tensor(name, "out", out, (queries, heads, v_cache.shape[3]), q, floats=True)
        if gate is not None:
            check_tensor(name, "gate", gate, out.shape, q, floats=True)
        if sinks is not None:
            check_tensor(name, "sinks", sinks, (heads,), q)
        if not (-math.inf < scale < math.inf and 0 <= softcap < math.inf):
            raise ArgumentError(f"{name}: scale is {scale} and softcap {softcap}; expected finite numbers")

    def route(self, card: Card, *arguments: Any) -> Decision:
        _, q, k_cache, v_cache, indices, *_, gate, _ = arguments
        if k_cache.dim() != 4 or v_cache.dim() != 4 or k_cache.shape[:2] != v_cache.shape[:2] or indices.dim() != 2:
            return to_torch("a cache or the indices have the wrong shape")
        if gate is not None and gate.dtype != q.dtype:
            return to_torch("the gate has another dtype than q")
        if reason := _plan.list_slots_unsupported(*indices.shape):
            return to_torch(reason)
        decision = PAGED_ATTENTION.route(card, *_planned_call(*arguments))
        return decision if decision.route.op == TORCH else _KERNELS

    def launch(self, decision: Decision, out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> None:
        # Attention's own checks would come only after the first launch.
        self.validate(out, q, k_cache, v_cache, *rest)
        indices, block_table, sequences, *options, gate, counters = rest
        blocks = _token_blocks(k_cache, v_cache)
        integers = (each if each is None else as_int32(each) for each in (indices, block_table, sequences))
        tables = _list_slots(*integers, *k_cache.shape[:2], blocks.page_step, blocks.token_step)
        gate = gate if gate is None else with_aligned_rows(gate)
        call = _paged_call(out, q, blocks, tables, *options)
        PAGED_ATTENTION.launch_through(lambda *ready: _merging_attention(*ready, counters, gate), *call)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        _, _, _, _, indices, *_, counters = arguments
        attention = PAGED_ATTENTION.planned_launches(card, decision, *_planned_call(*arguments), counters=len(counters))
        return [_plan.list_slots_launch(*indices.shape), *attention]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """Of two queries, one has a list that is long enough to be split."""
        for head, cache_dtype in ((256, dtype), (96, torch.float8_e4m3fn), (576, dtype)):
            k_cache, v_cache = random_caches(160, 1, head, cache_dtype)
            v_cache = k_cache[..., :512] if head == 576 else v_cache
            out, q, gate = (random(2, 3, cache.shape[3], dtype=dtype) for cache in (v_cache, k_cache, v_cache))
            indices = torch.stack([torch.randperm(80)[:70] for _ in range(2)]).int()
            indices[1, 5:60] = -1
            table = torch.randperm(len(k_cache), dtype=torch.int32).view(2, -1)
            options = (0.0, None, gate) if head == 256 else (2.0, torch.randn(3), None)
            lists = indices, table, torch.tensor([1, 0]).int()
            yield out, q, k_cache, v_cache, *lists, head**-0.5, *options, new_counters("cpu")


SPARSE_ATTENTION = register(SparseAttention())
