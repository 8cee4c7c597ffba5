"""What lies between the projections of latent attention and its cache: the latent's norm, RoPE and the cache write."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import WRITE_KV_CACHE, cache_layout, cache_signature, random_caches
from vllm_rocm._ops.attention.rope import random_angles, rotated
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.trace import Route

_KERNEL = Decision(Route("latent_rope_and_cache", "one launch for the latent's norm, RoPE and the cache write"))
_latent_rope_and_cache = PRIVATE.latent_rope_and_cache.default


class LatentRopeAndCache(Op):
    """`q` and `q_out` are the part of each head that rotates, and `kv` is `[tokens, 1, latent + that part]`.

    Rotated pairs are stored as two halves, even if they came `interleaved`.
    """

    name = "latent_rope_and_cache"
    category = "fused"
    mutates = ("q_out", "cache")
    raw_ops = (RawOp("latent_rope_and_cache", is_public=False),)

    def reference(
        self, q_out: Tensor, q: Tensor, kv: Tensor, angles: Tensor, interleaved: bool, weight: Tensor, eps: float,
        cache: Tensor, slots: Tensor,
    ) -> None:  # fmt: skip
        def turned(x: Tensor) -> Tensor:
            return rotated(torch.cat([x[..., 0::2], x[..., 1::2]], -1) if interleaved else x, angles, False)

        latent, key = kv.float().split([len(weight), angles.shape[1]], -1)
        latent, _ = NORM.reference(latent, None, weight, eps, 0.0, 0, False)
        row = torch.cat([latent, turned(key)], -1)
        WRITE_KV_CACHE.reference(row, row, cache, cache, slots, None, None)
        q_out.copy_(turned(q.float()))

    def route(self, card: Card, q_out: Tensor, q: Tensor, kv: Tensor, *rest: Any) -> Decision:
        *_, weight, _, cache, _ = rest
        layout = cache_layout(cache_signature(cache, cache[..., : len(weight)]))
        reason = _plan.latent_rope_unsupported(_plan.RopeProblem(kv.dtype, layout, len(kv), q.shape[1] + 1))
        return to_torch(reason) if reason else _KERNEL

    def launch(self, decision: Decision, *arguments: Any) -> None:
        _latent_rope_and_cache(*arguments)

    def planned_launches(self, card: Card, decision: Decision, q_out: Tensor, *_: object) -> list[_plan.PlannedLaunch]:
        return [_plan.latent_rope_launch(card.arch, q_out.shape[0], q_out.shape[1] + 1)]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for latent, rope, interleaved in ((512, 64, True), (40, 144, False)):
            q_out, q = (random(5, 3, rope, dtype=dtype) for _ in range(2))
            kv = random(5, 1, latent + rope, dtype=dtype)
            cache, _ = random_caches(32, 1, latent + rope, dtype)
            slots = torch.tensor([17, -1, 0, 31, 32], dtype=torch.int32)
            yield q_out, q, kv, random_angles(5, rope), interleaved, random(latent, dtype=dtype), 1e-6, cache, slots


LATENT_ROPE_AND_CACHE = register(LatentRopeAndCache())
