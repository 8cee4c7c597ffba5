"""What a pass takes for each token before its first layer. The model's own modules make that."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor


class Embedder(NamedTuple):
    look_up: Callable[[Tensor], Tensor]
    # From tokens and their embeddings, to the inputs of every layer side by side.
    per_layer: Callable[[Tensor, Tensor], Tensor] | None = None


class PromptRows(NamedTuple):
    """`Batch` describes each."""

    x: Tensor
    angles: Sequence[Tensor]
    layer_inputs: Mapping[int, Tensor] = {}
    hidden: Tensor | None = None
