"""The states of a recurrent layer.

A state can't be run backwards. To take tokens back, the cache keeps a checkpoint of its states and the inputs of the
tokens since, and runs those that stay again.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._ops.deltanet.recurrence import Recurrence


class TokenPlaces(NamedTuple):
    """The sequence and the position of each row of a pass, on the host. The sequences come in order."""

    sequences: Tensor
    positions: Tensor


class StateCache(ABC):
    def __init__(self, input_width: int, states: Sequence[Tensor], length: int) -> None:
        """There are two states, of which the first is a convolution's."""
        self._input_width = input_width
        self.states = states
        self.length = length
        self._checkpoint: list[Tensor] = []
        self._checkpoint_length = length
        self._log: list[tuple[Tensor, TokenPlaces]] = []

    @property
    def records_past(self) -> bool:
        return bool(self._checkpoint)

    def record_past(self) -> None:
        """The tokens from here on can be taken back."""
        self._checkpoint = [state.clone() for state in self.states]
        self._checkpoint_length = self.length
        self._log = []

    def new_log(self, rows: int) -> Tensor | None:
        """Room for the inputs of a pass, if they are wanted."""
        return self.states[0].new_empty(rows, self._input_width) if self.records_past else None

    def keep(self, projected: Tensor, places: TokenPlaces) -> None:
        if self.records_past:
            self._log.append((projected[: len(places.sequences)].clone(), places))

    def pass_padding(self, places: TokenPlaces) -> None:
        """In transformers, padding reaches the layer as zeros, which shift its convolution and decay any state."""
        zeros = self.states[0].new_zeros(len(places.sequences), self._input_width)
        self._advance(self.states, zeros, places.sequences)
        self.keep(zeros, places)

    def return_to(self, length: int) -> None:
        """The caller has put the states back."""
        self.length = length
        self._log = [(projected, places) for projected, places in self._log if places.positions[0] < length]
        if self.records_past and length < self._checkpoint_length:
            self.record_past()

    def commit(self, positions: int) -> None:
        self.length += positions

    def take_back(self, positions: int) -> None:
        """What stays then can't be taken back any more, as in transformers."""
        length = self.length - positions
        if positions and (not self.records_past or length < self._checkpoint_length):
            raise RuntimeError(
                f"can't crop {positions} tokens: a recurrent layer takes back only those that the fused decoder added "
                "since `activate_past_recording` was called on the cache, and since it was last cropped or changed"
            )
        if positions:
            for state, saved in zip(self.states, self._checkpoint, strict=True):
                state.copy_(saved)
            for projected, places in self._log:
                stays = places.positions < length
                if stays.any():
                    self._advance(self.states, projected[stays.to(projected.device)], places.sequences[stays])
        self.length = length
        if self.records_past:
            self.record_past()

    def states_before_steps(self) -> list[list[Tensor]]:
        """The states before each of the recorded steps since the last longer pass."""
        states = [state.clone() for state in self._checkpoint]
        found: list[list[Tensor]] = []
        for projected, places in self._log:
            is_step = len(places.positions) == len(states[0]) and places.positions.unique().numel() == 1
            found = [*found, [state.clone() for state in states]] if is_step else []
            self._advance(states, projected, places.sequences)
        return found

    def _advance(self, states: Sequence[Tensor], projected: Tensor, sequences: Tensor) -> None:
        numbers = torch.arange(len(states[0]) + 1, device="cpu")
        starts = torch.searchsorted(sequences.contiguous(), numbers).to(projected.device)
        self._run(states, projected, starts, numbers[:-1].to(starts.device))

    @abstractmethod
    def _run(self, states: Sequence[Tensor], inputs: Tensor, starts: Tensor, slots: Tensor) -> None:
        """Advances these states by the inputs that were kept."""


class RecurrentCache(StateCache):
    """That of Gated DeltaNet. Its states are the convolution's and the rule's."""

    def __init__(self, recurrence: Recurrence, widths: Sequence[int], states: Sequence[Tensor], length: int) -> None:
        """`widths` are those of the layer's projections."""
        super().__init__(sum(widths), states, length)
        self.recurrence = recurrence
        self.widths = widths
        self.ngrams: Any = None  # The cache of an n-gram layer, which transformers holds in the same layer of its own.

    def _run(self, states: Sequence[Tensor], inputs: Tensor, starts: Tensor, slots: Tensor) -> None:
        self.recurrence(inputs.split(list(self.widths), 1), states, starts, slots, None)
