"""The first half of a layer with Gated DeltaNet, up to its output projection.

norm + q, k, v, z, b, a | convolution + gates + delta rule + gated norm
"""

from typing import NamedTuple

from torch import Tensor

from vllm_rocm._decode.batch import LayerCache, StepInputs
from vllm_rocm._decode.blocks.projection import Norm, Projections, Residual
from vllm_rocm._ops.deltanet.recurrence import Recurrence


class DeltaNet(NamedTuple):
    projections: Projections
    recurrence: Recurrence
    norm: Norm
    window: None = None

    @property
    def split_norm(self) -> Norm | None:
        return self.projections.split_norm

    def __call__(self, stream: Residual, layer_cache: LayerCache, inputs: StepInputs) -> Tensor:
        slots = inputs.starts[:-1]  # Each sequence has one token, and the slot of its own number.
        norm = self.norm.weight, self.norm.eps
        projected = self.projections.of_residual(stream)
        out, _ = self.recurrence(projected, layer_cache.buffers, inputs.starts, slots, norm, inputs.counters)
        return out.flatten(1)
