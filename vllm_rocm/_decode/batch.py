"""What a pass reads besides the model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor


class PagedOperands(NamedTuple):
    """A layer's keys and values as the ops take them. In a latent cache, `v` is the start of `k`."""

    k: Tensor
    v: Tensor
    table: Tensor
    slots: Tensor  # Where this pass's tokens go.


class RecurrentOperands(NamedTuple):
    conv_state: Tensor
    state: Tensor
    log: Tensor | None  # Gets the layer's projections, if its tokens may be taken back.


class Batch(NamedTuple):
    """The tokens of each sequence in turn. Rows behind the last sequence are padding, and their results mean nothing.

    A block must pass these tensors to ops whole. A replay could not follow a view of one.
    """

    x: Tensor
    starts: Tensor  # The first row of each sequence, and then the end of the last.
    lengths: Tensor  # Each sequence's keys, with those of this pass.
    sequences: Tensor  # Their numbers, which are their slots in a recurrent state.
    counters: Tensor  # Zero between launches, so every launch may use them.
    angles: Sequence[Tensor]
    caches: Sequence[tuple[Tensor | None, ...]]  # Each is of the kind that its layer takes.
    is_step: bool  # Every sequence has the same few tokens, and there is no padding.
    is_causal: bool = True  # Otherwise the tokens are those of images, each of which sees the whole of its own.
    hidden: Tensor | None = None  # For an MTP layer: the hidden state from which each token was chosen.
    layer_inputs: Mapping[int, Tensor] = {}  # For the layers that take rows of their own, by their numbers.
    # In a trial, a recurrent layer leaves its states as they are. It adds here what would advance them.
    trial_inputs: list[tuple[Tensor, ...]] | None = None

    def tensors(self) -> list[Tensor]:
        cached = (tensor for operands in self.caches for tensor in operands if tensor is not None)
        rows = self.x, *(() if self.hidden is None else (self.hidden,)), *self.layer_inputs.values()
        return [*rows, self.starts, self.lengths, self.sequences, self.counters, *self.angles, *cached]

    def signature(self, tensors: Sequence[Tensor]) -> tuple[object, ...]:
        """What decides a pass's calls, given its `tensors`. That includes which layers share a table."""
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        kinds = tuple((numbers[id(tensor)], tensor.dtype) for tensor in tensors)
        return len(self.x), len(self.lengths), self.is_step, self.is_causal, tuple(self.layer_inputs), kinds
