"""The first half of a layer with attention, up to its output projection.

plain    norm + q, k, v | q and k norms + RoPE + cache write + attention + any gate
latent   norm + both compressions | norm + q | RoPE + the latent's norm + cache write | q into the latent's space |
         attention | out of that space

Where there is too much for attention's last workgroup to merge, that takes one more launch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import LayerCache, StepInputs
from vllm_rocm._decode.blocks.projection import Norm, Projection, Projections, Residual
from vllm_rocm._ops.attention.latent_rope import LATENT_ROPE_AND_CACHE
from vllm_rocm._ops.attention.merging import MERGING_ATTENTION
from vllm_rocm._ops.attention.rope import ROPE_ATTENTION
from vllm_rocm._ops.gemm.by_head import LINEAR_BY_HEAD
from vllm_rocm._ops.gemm.fused_linear import Linear


class Attention(NamedTuple):
    qkv: Projection
    head: int
    scale: float
    window: int | None
    softcap: float | None = None
    rotation: int = 0  # Which of the step's angles it takes.
    interleaved: bool = False  # RoPE pairs neighbours, and not the two halves of a head.
    gated: bool = False  # Each head of q is followed by the gate of its output.
    sinks: Tensor | None = None
    q_weight: Tensor | None = None  # This and the rest describe the norms of q and k.
    k_weight: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0

    def can_rotate(self, widths: Sequence[int]) -> bool:
        """`widths` are the elements of a head that each of the step's angles would turn."""
        return 0 < widths[self.rotation] <= self.head

    @property
    def split_norm(self) -> Norm | None:
        return self.qkv.split_norm

    def __call__(self, stream: Residual, layer_cache: LayerCache, inputs: StepInputs) -> Tensor:
        qkv = self.qkv.of_residual(stream).unflatten(1, (-1, self.head))
        kv_heads = layer_cache.pages.k.shape[2]
        q, k, v = qkv.split_with_sizes([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        heads = (q[:, ::2], k, v, q[:, 1::2]) if self.gated else (q, k, v, None)
        rotation = inputs.angles[self.rotation], self.interleaved
        norms = self.q_weight, self.k_weight, self.eps, self.offset
        options = self.scale, self.window or 0, self.softcap or 0.0, self.sinks
        out = ROPE_ATTENTION(*heads, *rotation, *norms, *layer_cache.pages, inputs.lengths, *options, inputs.counters)
        return out.flatten(1)


class LatentAttention(NamedTuple):
    """Every head reads one cached latent. The weights that would expand it are applied to q and to the result."""

    compress: Projections  # To q or its own latent, and to the keys' latent with their rotated part.
    expand_q: Projection | None
    latent_norm: Norm
    expand_kv: Linear
    heads: int
    unrotated: int  # This and the next are the parts of a head of q.
    rotated: int
    scale: float
    interleaved: bool
    window: None = None

    def can_rotate(self, widths: Sequence[int]) -> bool:
        return 0 < widths[0] == self.rotated

    def absorbed_weights(self) -> tuple[Tensor, Tensor]:
        """For each head, those into the latent's space and those out of it."""
        like = self.latent_norm.weight
        weight = self.expand_kv.weight
        # The kernels decode any format and any order of columns.
        dense = (
            weight.data
            if weight.is_dense
            else self.expand_kv(torch.eye(len(like), dtype=like.dtype, device=like.device)).T
        )
        by_head = dense.unflatten(0, (self.heads, -1))
        return by_head[:, : self.unrotated].mT, by_head[:, self.unrotated :]

    @property
    def split_norm(self) -> Norm | None:
        return self.compress.split_norm

    def __call__(self, stream: Residual, layer_cache: LayerCache, inputs: StepInputs) -> Tensor:
        x = stream.x
        cache, _, table, slots = layer_cache.pages
        into_latent, out_of_latent = layer_cache.buffers
        weight, eps, _ = self.latent_norm
        latent = len(weight)
        q, kv = self.compress.of_residual(stream)
        q = (self.expand_q(q) if self.expand_q else q).unflatten(1, (self.heads, -1))
        wide_q = x.new_empty(len(x), self.heads, cache.shape[3])
        rotating = wide_q[..., latent:], q[..., self.unrotated :], kv[:, None]
        LATENT_ROPE_AND_CACHE(*rotating, inputs.angles[0], self.interleaved, weight, eps, cache, slots)
        LINEAR_BY_HEAD(wide_q[..., :latent], q[..., : self.unrotated], into_latent)
        sequences = table, inputs.starts, inputs.lengths, 1, table.shape[1]
        attended = x.new_empty(len(x), self.heads, latent)
        options = self.scale, True, 0, 0.0, None, None, None
        MERGING_ATTENTION(attended, wide_q, cache, cache[..., :latent], *sequences, *options, inputs.counters)
        out = x.new_empty(len(x), *out_of_latent.shape[:2])
        LINEAR_BY_HEAD(out, attended, out_of_latent)
        return out.flatten(1)
