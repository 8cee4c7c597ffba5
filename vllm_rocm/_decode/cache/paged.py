"""The decoder's keys and values, in buffers that keep their addresses from step to step."""

import math

import torch
from torch import Tensor


class KVBuffer:
    """One layer's keys, values or latents, as `[places, sequences, KV heads, head size]`.

    Position p lies at place `p % places`. Only a layer that forgets what is outside its window ever wraps.
    """

    def __init__(self, like: Tensor, limit: int | None) -> None:
        """`like` is `[sequences, KV heads, tokens, head size]`, as are the tensors that are written and read."""
        sequences, heads, _, head = like.shape
        self.data = like.new_empty(0, sequences, heads, head)
        self.limit = limit or math.inf

    @property
    def place_bytes(self) -> int:
        return math.prod(self.data.shape[1:]) * self.data.element_size()

    def reserve(self, positions: int) -> None:
        """A KV buffer that can still grow has not wrapped, so its positions keep their places."""
        places = int(min(positions, self.limit))
        if places > len(self.data):
            grown = self.data.new_empty(places, *self.data.shape[1:])
            grown[: len(self.data)] = self.data
            self.data = grown

    def release(self) -> None:
        self.data = self.data.new_empty(0, *self.data.shape[1:])

    def write(self, tokens: Tensor, end: int) -> None:
        """The last of the tokens is at position `end - 1`."""
        spans = self._spans(end - tokens.shape[2], end)
        for span, piece in zip(spans, tokens.split([span.shape[2] for span in spans], 2), strict=True):
            span.copy_(piece)

    def read(self, end: int, *, copy: bool) -> Tensor:
        """The positions before `end` that a later token can see. Without `copy`, the result may be a view."""
        spans = self._spans(int(max(end - self.limit + 1, 0)), end)
        return torch.cat(spans, 2) if copy or len(spans) > 1 else spans[0]

    def as_blocks(self) -> Tensor:
        """A paged cache with one token in a block. `blocks_of` gives each position's block."""
        return self.data.flatten(0, 1)[:, None]

    def _spans(self, start: int, end: int) -> list[Tensor]:
        first = start % len(self.data)
        wrapped = first + end - start - len(self.data)
        spans = [self.data[first:], self.data[:wrapped]] if wrapped > 0 else [self.data[first : first + end - start]]
        return [span.permute(1, 2, 0, 3) for span in spans]


def blocks_of(positions: Tensor, places: int) -> Tensor:
    """For `[sequences, count]` positions in a KV buffer of so many places."""
    sequences = torch.arange(len(positions), device=positions.device)
    return (positions % places * len(positions) + sequences[:, None]).int()
