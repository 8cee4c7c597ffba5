"""What a source of drafts must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

MOST_DRAFTS = 7

# From the `[sequences, 1]` drafts so far and the `[sequences, vocabulary]` logits of the next, to that draft.
Choose = Callable[[Sequence[Tensor], Tensor], Tensor]


class Offer(NamedTuple):
    """Drafts that can be had now. The planner learns the acceptance of each different offer apart."""

    name: str
    most: int
    cost: float  # Of one draft, in plain steps.
    prior: float  # The acceptance that is expected before any has been seen.


class Drafter(ABC):
    """It lives for one call."""

    @abstractmethod
    def offer(self, is_padded: Sequence[bool]) -> Offer | None:
        """This is asked at every token, so it must be quick and launch nothing. A padded sequence needs no drafts."""

    @abstractmethod
    def draft(self, sequences: Tensor, count: int, choose: Choose) -> Tensor:
        """Returns `[sequences, count]` tokens that may follow. It must not wait for the device."""

    def guess(self) -> Sequence[int | None] | None:
        """The first drafts of the latest offer, if they cost nothing. A plain step can then judge them."""
        return None

    def note_tokens(self, tokens: Sequence[Sequence[int]]) -> None:  # noqa: B027
        """Gets the new tokens of each sequence."""

    def note_hidden(self, position: int, tokens: Tensor, hidden: Tensor) -> None:  # noqa: B027
        """Gets `[sequences, positions]` tokens that the model has kept, and their hidden states until its next pass."""
