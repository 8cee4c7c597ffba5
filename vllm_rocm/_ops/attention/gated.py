"""Attention for one token of each sequence, times the sigmoid of a gate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import random_caches
from vllm_rocm._ops.attention.paged import PAGED_ATTENTION
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import TORCH, Route

_KERNELS = Decision(Route("gated_attention", "decode or its merge applies the gate"))
_gated_attention = PRIVATE.gated_attention.default


def _without_gate(gate: Tensor, *arguments: Any) -> Arguments:
    """The arguments of `paged_attention`, with the gate in place of `out`."""
    *tensors, max_seqlen_k, scale = arguments
    return gate, *tensors, 1, max_seqlen_k, scale, True, 0, 0.0, None, None, None


class GatedAttention(Op):
    name = "gated_attention"
    category = "fused"
    raw_ops = (RawOp("gated_attention", is_public=False),)

    def reference(
        self, gate: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, cu_seqlens_q: Tensor,
        seq_lens: Tensor, max_seqlen_k: int, scale: float,
    ) -> Tensor:  # fmt: skip
        out = torch.zeros_like(gate, dtype=torch.float32)
        sequences = block_table, cu_seqlens_q, seq_lens
        PAGED_ATTENTION.reference(*_without_gate(out, q, k_cache, v_cache, *sequences, max_seqlen_k, scale))
        return (out * gate.float().sigmoid()).to(q.dtype)

    def fake(self, gate: Tensor, *_: Any) -> Tensor:
        return gate.new_empty(gate.shape)

    def validate(self, *arguments: Any) -> None:
        PAGED_ATTENTION.validate(*_without_gate(*arguments))

    def route(self, card: Card, *arguments: Any) -> Decision:
        _, q, _, _, table, *_ = arguments
        if len(q) > len(table):
            return to_torch("a sequence has more than one token")
        decision = PAGED_ATTENTION.route(card, *_without_gate(*arguments))
        return decision if decision.route.op == TORCH else _KERNELS

    def launch(self, decision: Decision, gate: Tensor, q: Tensor, *rest: Any) -> Tensor:
        out = gate.new_empty(gate.shape)
        _gated_attention(out, with_aligned_rows(q), *rest, with_aligned_rows(gate))
        return out

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return PAGED_ATTENTION.planned_launches(card, decision, *_without_gate(*arguments))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """The longer context is split, so the merge applies its gate."""
        for head, keys in ((256, 20), (96, 200)):
            gate, q = (random(2, 4, head, dtype=dtype) for _ in range(2))
            caches = random_caches(keys, 2, head, dtype)
            table = torch.stack([torch.randperm(len(caches[0]), dtype=torch.int32) for _ in range(2)])
            yield gate, q, *caches, table, torch.arange(3).int(), torch.tensor([keys, 7]).int(), keys, head**-0.5


GATED_ATTENTION = register(GatedAttention())
