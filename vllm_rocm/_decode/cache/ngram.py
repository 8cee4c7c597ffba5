"""The states of an n-gram layer: the last inputs of its convolution, and the last few tokens of each sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_rocm._decode.cache.recurrent import StateCache
from vllm_rocm._ops.hyper.dilated_conv import ADVANCE_CONV


class NGramCache(StateCache):
    """No kernel reads the tokens, so the decoder notes them apart from a pass. Padding counts as the end token."""

    def __init__(self, states: Sequence[Tensor], end_token: int, length: int) -> None:
        super().__init__(states[0].shape[1], states, length)
        self.end_token = end_token
        self._recorded = self.context  # While it records its past, the context at the checkpoint and the tokens since.

    @property
    def context(self) -> Tensor:
        return self.states[1]

    def with_context(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.context, tokens], 1)

    def note(self, history: Tensor) -> None:
        """Takes the tokens that `with_context` was given."""
        size = self.context.shape[1]
        self.context.copy_(history[:, -size:], non_blocking=True)
        if self.records_past:
            self._recorded = torch.cat([self._recorded, history[:, size:].to(self.context.device)], 1)

    def note_first(self, history: Tensor, count: Tensor) -> None:
        """Takes only so many of them. `count` is on the device."""
        columns = torch.arange(self.context.shape[1], device=count.device) + count
        torch.index_select(history, 1, columns, out=self.context)

    def record_past(self) -> None:
        super().record_past()
        self._recorded = self.context.clone()

    def return_to(self, length: int) -> None:
        if not length:
            self.context.fill_(self.end_token)
        super().return_to(length)
        self._recorded = self._recorded[:, : self.context.shape[1] + length - self._checkpoint_length]

    def take_back(self, positions: int) -> None:
        recorded = self._recorded
        super().take_back(positions)
        if positions:
            self.context.copy_(recorded[:, :-positions][:, -self.context.shape[1] :])
            self.record_past()

    def states_before_steps(self) -> list[list[Tensor]]:
        found = super().states_before_steps()
        for back, (_, context) in enumerate(reversed(found), 1):
            context.copy_(self._recorded[:, :-back][:, -context.shape[1] :])
        return found

    def _run(self, states: Sequence[Tensor], inputs: Tensor, starts: Tensor, slots: Tensor) -> None:
        ADVANCE_CONV(inputs, states[0], starts.int(), slots.int())
