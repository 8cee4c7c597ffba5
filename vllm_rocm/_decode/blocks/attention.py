"""The first half of a layer with attention, up to its output projection.

plain    norm + q, k, v | q and k norms + RoPE + cache write + attention + any gate
latent   norm + both compressions | norm + q | RoPE + the latent's norm + cache write | q into the latent's space |
         attention | out of that space

Where there is too much for attention's last workgroup to merge, that takes one more launch. In a prompt, or with
several drafts or very wide heads, so does all that comes before plain attention. A norm over all of a token's heads is
a launch too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.projection import Norm, Projection, Projections, Residual, has_many_tokens
from vllm_rocm._ops.attention.latent_rope import LATENT_ROPE_AND_CACHE
from vllm_rocm._ops.attention.merging import MERGING_ATTENTION
from vllm_rocm._ops.attention.rope import ROPE_ATTENTION
from vllm_rocm._ops.core.layout import aligned_copy
from vllm_rocm._ops.gemm.by_head import LINEAR_BY_HEAD
from vllm_rocm._ops.gemm.fused_linear import Linear

_ANY_KEYS = 2**30


class Attention(NamedTuple):
    """`qkv` has one layer that holds all three, or one for each. A fourth gives the gate of the output.

    With two layers, v is k as it was before its norm. With a `source`, there is only q.
    """

    qkv: Projection
    head: int
    kv_heads: int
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
    normalizes_v: bool = False  # With the same eps, and no weight.
    whole_norms: tuple[Norm, Norm] | None = None  # Of q and of k, over all their heads together.
    scales_q: bool = False  # By the last of the step's angles, which then has one factor a token.
    images_see_ahead: bool = True  # Otherwise it is causal in every pass.
    source: int | None = None  # An earlier layer, whose keys and values it reads in place of any of its own.

    def can_rotate(self, widths: Sequence[int]) -> bool:
        """`widths` are the elements of a head that each of the step's angles would turn."""
        return 0 < widths[self.rotation] <= self.head

    @property
    def split_norm(self) -> Norm | None:
        return self.qkv.split_norm

    def token_bytes(self) -> int:
        return 6 * self.qkv.rows  # The projections, the rotated q and the result.

    def __call__(self, stream: Residual, pages: Any, batch: Batch) -> Tensor:
        return self.attend(self.qkv.apart(stream), pages, batch)

    def attend(
        self, projected: Sequence[Tensor], pages: Any, batch: Batch, lists: Sequence[Tensor | None] = (None, None)
    ) -> Tensor:
        """From the results of `qkv`. `lists` may have the slots that an indexer chose, and their counts."""
        rotation = batch.angles[self.rotation], self.interleaved
        norms = self.q_weight, self.k_weight, self.eps, self.offset
        options = self.scale, self.window or 0, self.softcap or 0.0, self.sinks
        kind = None if batch.is_step else batch.starts, batch.is_causal or not self.images_see_ahead
        scaling = self.normalizes_v, batch.angles[-1] if self.scales_q else None
        heads = self._heads(list(projected))
        return ROPE_ATTENTION(
            *heads, *rotation, *norms, *pages, batch.lengths, *options, batch.counters, *kind, *scaling, *lists
        ).flatten(1)

    def _heads(self, projected: list[Tensor]) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Those of q, k, v and the gate."""
        for index, norm in enumerate(self.whole_norms or ()):
            projected[index] = norm(projected[index])
        parts: Sequence[Tensor] = [part.unflatten(1, (-1, self.head)) for part in projected]
        if self.source is not None:
            return parts[0], None, None, None
        if len(parts) == 1:
            parts = parts[0].split_with_sizes([parts[0].shape[1] - 2 * self.kv_heads, self.kv_heads, self.kv_heads], 1)
        q, k, *others = parts
        v = others[0] if others else k
        if self.gated:
            return q[:, ::2], k, v, q[:, 1::2]
        return q, k, v, others[1] if len(others) > 1 else None


class LatentAttention(NamedTuple):
    """Every head reads one cached latent. The weights that would expand it are applied to q and to the result."""

    compress: Projections  # To q or its own latent, and to the keys' latent with their rotated part.
    expand_q: Projection | None
    latent_norm: Norm
    into_latent: Tensor  # This and the next come from `absorbed_weights`.
    out_of_latent: Tensor
    rotated: int  # Of a head of q. The rest comes before it.
    scale: float
    interleaved: bool
    window: None = None

    def can_rotate(self, widths: Sequence[int]) -> bool:
        return 0 < widths[0] == self.rotated

    @property
    def split_norm(self) -> Norm | None:
        return self.compress.split_norm

    def token_bytes(self) -> int:
        heads, latent, unrotated = self.into_latent.shape
        return 4 * heads * (latent + unrotated + self.rotated)

    def __call__(self, stream: Residual, pages: Any, batch: Batch) -> Tensor:
        x = stream.x
        cache, latents, table, slots = pages
        heads, latent, unrotated = self.into_latent.shape
        weight, eps, _ = self.latent_norm
        q, kv = self.compress.apart(stream)
        q = (self.expand_q(q) if self.expand_q else q).unflatten(1, (heads, -1))
        wide_q = x.new_empty(len(x), heads, cache.shape[3])
        rotating = wide_q[..., latent:], q[..., unrotated:], kv[:, None]
        LATENT_ROPE_AND_CACHE(*rotating, batch.angles[0], self.interleaved, weight, eps, cache, slots)
        _multiply_by_head(wide_q[..., :latent], q[..., :unrotated], self.into_latent)
        # The table's width then bounds the keys, so a replay can have another.
        most_queries = len(x) // len(table) if batch.is_step else len(x)
        sequences = table, batch.starts, batch.lengths, most_queries, _ANY_KEYS
        attended = x.new_empty(len(x), heads, latent)
        options = self.scale, True, 0, 0.0, None, None, None
        MERGING_ATTENTION(attended, wide_q, cache, latents, *sequences, *options, batch.counters)
        out = x.new_empty(len(x), *self.out_of_latent.shape[:2])
        _multiply_by_head(out, attended, self.out_of_latent)
        return out.flatten(1)


def absorbed_weights(expand_kv: Linear, like: Tensor, heads: int, unrotated: int) -> tuple[Tensor, Tensor]:
    """Copies of the weights that expand a latent: for each head, those into its space and those out of it."""
    weight = expand_kv.weight
    # The kernels decode any format and any order of columns.
    dense = weight.data if weight.is_dense else expand_kv(torch.eye(weight.k, dtype=like.dtype, device=like.device)).T
    by_head = dense.unflatten(0, (heads, -1))
    return aligned_copy(by_head[:, :unrotated].mT), aligned_copy(by_head[:, unrotated:])


def _multiply_by_head(out: Tensor, x: Tensor, weights: Tensor) -> None:
    if has_many_tokens(x):
        torch.bmm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
    else:
        LINEAR_BY_HEAD(out, x, weights)
