"""Cuts a prompt into chunks of positions, and each chunk into passes. All of this is on the host."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

ROW_MULTIPLE = 32  # The tiled GEMM multiplies so many tokens at once, so padding up to it costs nothing.


class Span(NamedTuple):
    """Adjacent positions of one sequence."""

    sequence: int
    first: int
    end: int


class Pass(NamedTuple):
    spans: list[Span]  # At most one of each sequence, in their order.
    is_causal: bool


class Chunk(NamedTuple):
    """The same positions of every sequence. A sequence's padding comes before its tokens."""

    first: int
    end: int
    padding: list[Span]
    passes: list[Pass]


def chunks_of(
    sequences: int, first: int, end: int, most: int, visible: Tensor | None, images: Tensor | None
) -> list[Chunk]:
    """The chunks from position `first` to `end`. One is wider than `most` only where that would cut an image.

    `visible` marks what is not padding, and `images` the tokens that see all of their image. Either may be None, or
    covers the positions from 0 to `end`.
    """
    padding = _runs(None if visible is None else ~visible, first)
    pictures = _runs(images if images is None or visible is None else images & visible, first)
    count = -(-(end - first) // most)
    width = min(-(-(end - first) // (count * ROW_MULTIPLE)) * ROW_MULTIPLE, most)
    cuts = {cut for cut in range(first, end, width) if not any(span.first < cut < span.end for span in pictures)}
    edges = sorted(cuts | {span.first for span in padding} | {end})
    return [_chunk(sequences, *pair, padding, pictures) for pair in itertools.pairwise(edges)]


def cuts_an_image(visible: Tensor, images: Tensor, first: int) -> bool:
    """Whether one sequence's padding starts in the middle of another's image. No chunk could then hold both."""
    return any(
        image.first < span.first < image.end for image in _runs(images, first) for span in _runs(~visible, first)
    )


def longest_image(images: Tensor, first: int) -> int:
    return max((image.end - image.first for image in _runs(images, first)), default=0)


def _runs(marks: Tensor | None, first: int) -> list[Span]:
    if marks is None:
        return []
    changes = torch.nn.functional.pad(marks[:, first:].to(torch.int8), (1, 1)).diff().nonzero().tolist()
    return [
        Span(row, first + start, first + end)
        for (row, start), (_, end) in zip(changes[::2], changes[1::2], strict=True)
    ]


def _chunk(sequences: int, first: int, end: int, all_padding: list[Span], pictures: list[Span]) -> Chunk:
    padding = [Span(span.sequence, first, min(span.end, end)) for span in all_padding if span.first <= first < span.end]
    starts = dict.fromkeys(range(sequences), first) | {span.sequence: span.end for span in padding}
    turns: dict[int, list[Span]] = {}
    for sequence, start in starts.items():
        inside = (span for span in pictures if span.sequence == sequence and first <= span.first < end)
        edges = [start, *(edge for span in inside for edge in span[1:]), end]
        # Text and images take turns, and text comes first, even if there is none.
        for turn, (begin, stop) in enumerate(itertools.pairwise(edges)):
            if begin < stop:
                turns.setdefault(turn, []).append(Span(sequence, begin, stop))
    return Chunk(first, end, padding, [Pass(turns[turn], turn % 2 == 0) for turn in sorted(turns)])
