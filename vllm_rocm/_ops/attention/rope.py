"""What lies between a layer's first projection and its attention: the norms of q and k, RoPE and the cache write."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import WRITE_KV_CACHE, cache_layout, cache_signature, random_caches
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import with_adjacent_elements
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("rope_and_cache", "one launch for the norms of q and k, RoPE and the cache write"))
_rope_and_cache = PRIVATE.rope_and_cache.default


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


def _q_heads(qkv: Tensor, *rest: Any) -> int:
    *_, v_cache, _, gated = rest
    return (qkv.shape[1] - 2 * v_cache.shape[2]) // (2 if gated else 1)


def _empty_q(qkv: Tensor, *rest: Any) -> Tensor:
    return qkv.new_empty(qkv.shape[0], _q_heads(qkv, *rest), qkv.shape[2])


class RopeAndCache(Op):
    """Takes `[tokens, the heads of q and k and v, head size]`, and returns q.

    A token's `angles` are fp32: the cosines of its rotated pairs, and then their sines. If `gated`, each head of
    q is followed by its gate, which is skipped.
    """

    name = "rope_and_cache"
    category = "fused"
    mutates = ("k_cache", "v_cache")
    raw_ops = (RawOp("rope_and_cache", _empty_q, is_public=False),)

    def reference(
        self,
        qkv: Tensor,
        angles: Tensor,
        interleaved: bool,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        eps: float,
        offset: float,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        gated: bool,
    ) -> Tensor:
        def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
            if weight is not None:
                x, _ = NORM.reference(x, None, weight, eps, offset, 0, False)
            return rotated(x, angles, interleaved).to(qkv.dtype)

        kv_heads = k_cache.shape[2]
        q, k, v = qkv.float().split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        WRITE_KV_CACHE.reference(prepared(k, k_weight), v, k_cache, v_cache, slots, None, None)
        return prepared(q[:, ::2] if gated else q, q_weight)

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_q(*arguments)

    def route(self, card: Card, qkv: Tensor, *rest: Any) -> Decision:
        *_, k_cache, v_cache, _, _ = rest
        cache = cache_layout(cache_signature(k_cache, v_cache))
        reason = _plan.rope_unsupported(_plan.RopeProblem(qkv.dtype, cache, qkv.shape[0], qkv.shape[1]))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, qkv: Tensor, angles: Tensor, *rest: Any) -> Tensor:
        return _rope_and_cache(with_adjacent_elements(qkv), with_adjacent_elements(angles), *rest)

    def planned_launches(self, card: Card, decision: Decision, qkv: Tensor, *rest: Any) -> list[_plan.PlannedLaunch]:
        *_, v_cache, _, _ = rest
        return [_plan.rope_launch(card.arch, len(qkv), _q_heads(qkv, *rest) + 2 * v_cache.shape[2], False)]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for head, turning, interleaved, normed in (
            (128, 128, False, True),
            (256, 64, True, True),
            (96, 72, False, False),
        ):
            gated = head == 256
            weights = (random(head, dtype=dtype) if normed else None for _ in range(2))
            caches = random_caches(32, 2, head, dtype)
            slots = torch.tensor([17, -1, 0, 31, 32], dtype=torch.int32)
            yield (
                random(5, 10 if gated else 7, head, dtype=dtype),
                random_angles(5, turning),
                interleaved,
                *weights,
                1e-6,
                float(interleaved),
                *caches,
                slots,
                gated,
            )


ROPE_AND_CACHE = register(RopeAndCache())
