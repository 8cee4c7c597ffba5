"""One token's pass through a model.

norm + q, k, v | q and k norms + RoPE + cache write | attention | its merge | o + residual | the MLP, in mlp.py
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.mlp import DenseMlp, Mixture, add_branch
from vllm_rocm._decode.projection import Norm, Projection
from vllm_rocm._ops.attention import paged_attention
from vllm_rocm._ops.rope import ROPE_AND_CACHE


class Attention(NamedTuple):
    kv_heads: int  # No launch reads it, but a kept workspace is reused only if all these fields are the same.
    head: int
    scale: float
    softcap: float | None
    window: int | None
    rotation: int  # Which of the step's angles it takes.
    interleaved: bool
    sinks: Tensor | None = None
    q_weight: Tensor | None = None  # This and the rest describe the norms of q and k.
    k_weight: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0


class Layer(NamedTuple):
    qkv: Projection
    attention: Attention
    out: Projection
    after_attention: Norm | None
    mlp: DenseMlp | Mixture


class Decoder(NamedTuple):
    """A model as plain values. Its tensors share the memory of the model's own."""

    layers: tuple[Layer, ...]
    last_norm: Norm  # A launch of its own costs less than a prologue in each of the head's many workgroups.
    head: Projection
    logit_softcap: float | None


class Pages(NamedTuple):
    """A layer's cache as the ops take it."""

    k: Tensor
    v: Tensor
    table: Tensor
    slots: Tensor  # Where this step's tokens go.


class StepInputs(NamedTuple):
    """They keep their addresses from step to step, so that a graph can read them."""

    x: Tensor
    starts: Tensor
    lengths: Tensor
    angles: Sequence[Tensor]
    pages: Sequence[Pages]


def step(decoder: Decoder, inputs: StepInputs) -> Tensor:
    """Returns the logits."""
    x = inputs.x
    for layer, pages in zip(decoder.layers, inputs.pages, strict=True):
        attended = _attend(layer.attention, layer.qkv(x), pages, inputs)
        x = add_branch(x, layer.out, attended, layer.after_attention)
        x = layer.mlp(x, x)
    logits = decoder.head(decoder.last_norm(x))
    softcap = decoder.logit_softcap
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def _attend(layer: Attention, qkv: Tensor, pages: Pages, inputs: StepInputs) -> Tensor:
    rotation = inputs.angles[layer.rotation], layer.interleaved
    norms = layer.q_weight, layer.k_weight, layer.eps, layer.offset
    q = ROPE_AND_CACHE(qkv.unflatten(1, (-1, layer.head)), *rotation, *norms, pages.k, pages.v, pages.slots)
    sequences = pages.table, inputs.starts, inputs.lengths, 1, pages.table.shape[1]
    out = paged_attention(
        q,
        pages.k,
        pages.v,
        *sequences,
        scale=layer.scale,
        window=layer.window,
        softcap=layer.softcap,
        sinks=layer.sinks,
    )
    return out.flatten(1)
