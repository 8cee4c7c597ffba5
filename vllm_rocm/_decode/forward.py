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
from vllm_rocm._decode.blocks.projection import Norm, Projection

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
    x = inputs.x
    for layer, layer_cache in zip(decoder.layers, inputs.caches, strict=True):
        x = add_branch(x, layer.out, layer.mixer(x, layer_cache, inputs), layer.after_mixer)
        x = layer.mlp(x, x)
    logits = decoder.head(decoder.last_norm(x))
    softcap = decoder.logit_softcap
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap
