"""Paged attention for a caller that owns counters, with which decode can merge its own splits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import random_caches
from vllm_rocm._ops.attention.paged import PAGED_ATTENTION
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import TORCH, Route

_KERNELS = Decision(Route("merging_attention", "decode's last workgroup merges the splits, unless they are many"))
_merging_attention = PRIVATE.merging_attention.default


class MergingAttention(Op):
    """The arguments before `counters` are those of `PagedAttention`."""

    name = "merging_attention"
    category = "fused"
    mutates = ("out", "counters")
    raw_ops = (RawOp(name, is_public=False),)

    def reference(
        self, out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor,
        cu_seqlens_q: Tensor, seq_lens: Tensor, max_seqlen_q: int, max_seqlen_k: int, scale: float, causal: bool,
        window: int, softcap: float, sinks: Tensor | None, k_scale: Tensor | None, v_scale: Tensor | None,
        counters: Tensor,
    ) -> None:  # fmt: skip
        sequences: Arguments = block_table, cu_seqlens_q, seq_lens, max_seqlen_q, max_seqlen_k
        options: Arguments = scale, causal, window, softcap, sinks, k_scale, v_scale
        PAGED_ATTENTION.reference(out, q, k_cache, v_cache, *sequences, *options)

    def validate(self, *arguments: Any) -> None:
        PAGED_ATTENTION.validate(*arguments[:-1])

    def route(self, card: Card, *arguments: Any) -> Decision:
        decision = PAGED_ATTENTION.route(card, *arguments[:-1])
        return decision if decision.route.op == TORCH else _KERNELS

    def launch(self, decision: Decision, *arguments: Any) -> None:
        PAGED_ATTENTION.launch_through(lambda *ready: _merging_attention(*ready, arguments[-1]), *arguments[:-1])

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return PAGED_ATTENTION.planned_launches(card, decision, *arguments[:-1], counters=len(arguments[-1]))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """Of two sequences, the longer one is split."""
        for head, cache_dtype in ((128, dtype), (96, torch.float8_e4m3fn), (576, dtype)):
            k_cache, v_cache = random_caches(80, 1, head, cache_dtype)
            v_cache = k_cache[..., :512] if head == 576 else v_cache
            out, q = (random(2, 3, cache.shape[3], dtype=dtype) for cache in (v_cache, k_cache))
            table = torch.stack([torch.randperm(len(k_cache), dtype=torch.int32) for _ in range(2)])
            sequences = table, torch.arange(3).int(), torch.tensor([75, 7]).int(), 1, 75
            options = head**-0.5, True, 0, 0.0, torch.randn(3), None, None
            yield out, q, k_cache, v_cache, *sequences, *options, new_counters("cpu")


MERGING_ATTENTION = register(MergingAttention())
