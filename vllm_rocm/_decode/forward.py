"""One token's pass through a model.

A layer is made of the blocks in blocks/:

    a mixer, which is attention or Gated DeltaNet | its output projection + residual | an MLP + residual
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import StepInputs
from vllm_rocm._decode.blocks.attention import Attention, LatentAttention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp, add_branch
from vllm_rocm._decode.blocks.projection import Norm, Projection, Residual

Mixer = Attention | LatentAttention | DeltaNet


class DecoderLayer(NamedTuple):
    mixer: Mixer
    out: Projection
    mlp: DenseMlp | MoeMlp
    after_mixer: Norm | None = None  # Some families normalise a branch before they add it.


class Decoder(NamedTuple):
    """A model as plain values. Its tensors share the memory of the model's own."""

    layers: tuple[DecoderLayer, ...]
    last_norm: Norm  # A launch of its own costs less than a prologue in each of the head's many workgroups.
    head: Projection
    logit_softcap: float | None


def forward(decoder: Decoder, inputs: StepInputs) -> Tensor:
    """Returns the logits."""
    stream = Residual(inputs.x)
    next_norms = [*(layer.mixer.split_norm for layer in decoder.layers[1:]), None]
    for layer, layer_cache, next_norm in zip(decoder.layers, inputs.caches, next_norms, strict=True):
        mixed = layer.mixer(stream, layer_cache, inputs)
        stream = add_branch(stream.x, layer.out, mixed, layer.after_mixer, layer.mlp.split_norm)
        stream = layer.mlp(stream, next_norm, inputs.counters)
    logits = decoder.head(decoder.last_norm(stream.x))
    softcap = decoder.logit_softcap
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap
