"""What a step reads besides the model. It keeps its addresses from step to step, so that a graph can read it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class PagedCache(NamedTuple):
    """A layer's cache as the ops take it. A latent cache is both `k` and `v`."""

    k: Tensor
    v: Tensor
    table: Tensor
    slots: Tensor  # Where this step's tokens go.


class LayerCache(NamedTuple):
    """All that the workspace keeps for one layer."""

    pages: Any  # PagedCache, or None for a layer that keeps no keys.
    buffers: Sequence[Tensor]  # Recurrent states, or absorbed weights.


class StepInputs(NamedTuple):
    x: Tensor
    starts: Tensor
    lengths: Tensor
    angles: Sequence[Tensor]
    caches: Sequence[LayerCache]
    counters: Tensor  # Zero between launches, so every launch of the step may use them.
