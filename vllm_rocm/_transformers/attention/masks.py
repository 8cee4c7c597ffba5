"""From an attention mask to the keys that `paged_attention` reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.attention.pages import BlockTable

# Up to this many queries that repeat their neighbour's keys cost less one by one than a second launch does.
_MAX_SINGLE_QUERIES = 32


class AttentionShape(NamedTuple):
    batch: int
    queries: int
    keys: int
    kv_heads: int
    device: torch.device


class MaskPlan(NamedTuple):
    """The attention's result is the sum of one call for each of `pages`."""

    pages: tuple[BlockTable, ...]
    blind_queries: Tensor | None = None  # [batch * queries], if an additive mask hides every key from some.


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def plan_without_mask(sizes: AttentionShape, causal: bool) -> MaskPlan:
    """As in SDPA, causal queries line up with the first keys."""
    if causal and sizes.keys < sizes.queries:
        raise UnsupportedError("causal attention has fewer keys than queries")
    counting = torch.arange(sizes.batch + 1, dtype=torch.int32, device=sizes.device)
    lengths = counting.new_full((sizes.batch,), sizes.queries if causal else sizes.keys)
    pages = BlockTable(counting[:-1, None], counting * sizes.queries, lengths, causal=causal or sizes.queries == 1)
    return MaskPlan((pages,))


def plan_for_mask(mask: Tensor, sizes: AttentionShape, known_binary: bool) -> MaskPlan:
    """`known_binary` vouches that an additive mask only hides keys.

    Raises:
        UnsupportedError: if no pages give the mask's result.
    """
    batch, queries, keys, _, device = sizes
    shape = mask.shape
    fits = len(shape) == 4 and shape[0] in (1, batch) and shape[1] == 1 and shape[2] in (1, queries)
    if not fits or shape[3] != keys or mask.device != device:
        raise UnsupportedError("the mask is not one of [batch, 1, queries, keys]")
    additive = mask.dtype != torch.bool
    inspects_values = additive and not known_binary
    if (queries > 1 or inspects_values) and (torch.compiler.is_compiling() or is_capturing(device)):
        raise UnsupportedError("this mask can't be inspected while compiling or capturing a graph")
    if inspects_values and not only_hides(mask):
        raise UnsupportedError("the mask adds a bias")

    visible = (mask == 0 if additive else mask)[:, 0].expand(batch, queries, keys)
    pages = (_one_query(visible[:, 0], sizes),) if queries == 1 else _many_queries(visible, sizes)
    if additive and (queries > 1 or inspects_values):
        blind_queries = ~visible.any(-1).flatten()
        if blind_queries.any():
            return MaskPlan(pages, blind_queries)
    return MaskPlan(pages)


def only_hides(mask: Tensor) -> Tensor:
    return ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all()


def _one_query(visible: Tensor, sizes: AttentionShape) -> BlockTable:
    """One query can follow any mask without the host reading it."""
    ranks = visible.cumsum(1)
    starts = torch.arange(sizes.batch + 1, dtype=torch.int32, device=sizes.device)
    return BlockTable(_blocks_of(visible, ranks, starts[:-1], sizes), starts, ranks[:, -1].int(), block_per_key=True)


def _blocks_of(kept: Tensor, ranks: Tensor, rows: Tensor, sizes: AttentionShape) -> Tensor:
    """For each row of the batch, the blocks of its kept keys, moved to the front."""
    keys = torch.arange(sizes.keys, dtype=torch.int32, device=sizes.device)
    blocks = keys.add(rows[:, None], alpha=sizes.kv_heads * sizes.keys)
    # The other keys land in column 0.
    return blocks.new_zeros(sizes.batch, sizes.keys + 1).scatter_(1, ranks * kept, blocks)[:, 1:]


def _many_queries(visible: Tensor, sizes: AttentionShape) -> tuple[BlockTable, ...]:
    """Leaves out the keys that no query sees, such as padding. Each query must then see one range of the rest.

    Neighbouring queries whose ranges advance by one key form a causal sequence. Those with equal ranges, such as
    padding on the right, form a sequence that is not causal.
    """
    kept = visible.any(1)
    ranks = kept.cumsum(1)
    counts = visible.sum(-1, dtype=torch.int32)
    first = visible.view(torch.uint8).argmax(-1)
    last = sizes.keys - 1 - visible.flip(-1).view(torch.uint8).argmax(-1)
    begin = (ranks.gather(1, first) - 1).where(counts > 0, 0)
    end = ranks.gather(1, last).where(counts > 0, 0)
    if not torch.equal(end - begin, counts.long()):
        raise UnsupportedError("the mask leaves gaps among the keys of a query")

    window = int(counts.max())
    # These compare each query with the one before it.
    repeats = (begin.diff() == 0) & (end.diff() == 0)
    advances = (end.diff() == 1) & (begin[:, 1:] == torch.maximum(begin[:, :-1], end[:, 1:] - window))
    is_repeated = _after_first(repeats) | torch.nn.functional.pad(repeats, (0, 1))
    is_flat = is_repeated & (counts > 0)
    flat_count = int(is_flat.sum())
    only_flat = flat_count == int((counts > 0).sum())
    ranges = _KeyRanges(begin, end, kept, ranks, sizes)
    if flat_count <= _MAX_SINGLE_QUERIES and not only_flat:
        return (ranges.pages(counts > 0, advances, window, causal=True),)
    flat = ranges.pages(is_flat, repeats, 0, causal=False)
    return (flat,) if only_flat else (ranges.pages(~is_flat & (counts > 0), advances, window, causal=True), flat)


class _KeyRanges(NamedTuple):
    """Query (b, i) sees the kept keys of row b from number `begin[b, i]` up to `end[b, i]`."""

    begin: Tensor
    end: Tensor
    kept: Tensor
    ranks: Tensor
    sizes: AttentionShape

    def pages(self, served: Tensor, continues: Tensor, window: int, causal: bool) -> BlockTable:
        """Cuts the queries into sequences. Those that are not `served` get no keys, and so a result of zero."""
        batch, queries, keys, _, device = self.sizes
        both_served = served[:, 1:] & served[:, :-1]
        neither_served = ~served[:, 1:] & ~served[:, :-1]
        joins_previous = _after_first(both_served & continues | neither_served)
        firsts = (~joins_previous).flatten().nonzero()[:, 0]
        starts = torch.nn.functional.pad(firsts, (0, 1), value=batch * queries)
        rows = firsts // queries
        begin = (self.begin * served).flatten()[firsts]
        lengths = (self.end * served).flatten()[starts[1:] - 1] - begin
        window = window if window < int(lengths.max()) else 0

        has_gaps = (self.kept[:, 1:] & ~self.kept[:, :-1]).any()
        if not has_gaps and not begin.any():
            return BlockTable(rows.int()[:, None], starts.int(), lengths.int(), False, window, causal)
        blocks = _blocks_of(self.kept, self.ranks, torch.arange(batch, dtype=torch.int32, device=device), self.sizes)
        columns = (begin[:, None] + torch.arange(keys, device=device)).clamp_(max=keys - 1)
        return BlockTable(blocks[rows[:, None], columns], starts.int(), lengths.int(), True, window, causal)


def _after_first(flags: Tensor) -> Tensor:
    """From one flag for each pair of neighbours to one for each query. A row's first query gets False."""
    return torch.nn.functional.pad(flags, (1, 0))
