"""One token's pass through a model.

a mixer, in attention.py or deltanet.py | its output projection + residual | the MLP, in mlp.py
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.attention import Attention, LatentAttention
from vllm_rocm._decode.deltanet import DeltaNet
from vllm_rocm._decode.inputs import StepInputs
from vllm_rocm._decode.mlp import DenseMlp, Mixture, add_branch
from vllm_rocm._decode.projection import Norm, Projection

Mixer = Attention | LatentAttention | DeltaNet


class Layer(NamedTuple):
    mixer: Mixer
    out: Projection
    after_mixer: Norm | None
    mlp: DenseMlp | Mixture


class Decoder(NamedTuple):
    """A model as plain values. Its tensors share the memory of the model's own."""

    layers: tuple[Layer, ...]
    last_norm: Norm  # A launch of its own costs less than a prologue in each of the head's many workgroups.
    head: Projection
    logit_softcap: float | None


def step(decoder: Decoder, inputs: StepInputs) -> Tensor:
    """Returns the logits."""
    x = inputs.x
    for layer, memory in zip(decoder.layers, inputs.memories, strict=True):
        x = add_branch(x, layer.out, layer.mixer(x, memory, inputs), layer.after_mixer)
        x = layer.mlp(x, x)
    logits = decoder.head(decoder.last_norm(x))
    softcap = decoder.logit_softcap
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap
