"""Chooses the tokens that each query attends to: those of its best complete blocks, and of its unfinished block.

A row of `lists` has room for k blocks and for one that lacks a token, so its width gives k. It gets the tokens in
ascending order, and then -1. Of blocks with equal scores the lower is taken. Both ops return the lists' lengths.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_int32, row_alignment, with_adjacent_elements, with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.sparse.pages import check_rank, check_table, paged_rows
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.errors import ArgumentError
from vllm_rocm._runtime.trace import Route

_MAX_PRODUCTS_AT_ONCE = 1 << 24

_SELECT = Decision(Route("select_tokens", "scores the blocks and takes the best, where a query may see too many"))
_TOP = Decision(Route("top_tokens", "a radix select"))
_select_tokens = PRIVATE.select_tokens.default
_top_tokens = PRIVATE.top_tokens.default


def list_width(budget: int, block_size: int) -> int:
    """For a budget of so many tokens. The unfinished block does not count against it."""
    return (budget // block_size + 1) * block_size - 1


def _empty_counts(lists: Tensor, *_: Any) -> Tensor:
    return lists.new_empty(lists.shape[0], dtype=torch.int32)


def _check_lists(op: str, lists: Tensor, like: Tensor, block_size: int) -> None:
    check_table(op, "lists", lists, like, like.shape[0])
    if block_size < 1:
        raise ArgumentError(f"{op}: block_size is {block_size}; expected a positive count")
    if (lists.shape[1] + 1) % block_size or lists.shape[1] < block_size:
        expected = f"whole blocks of {block_size}, and {block_size - 1} more"
        raise ArgumentError(f"{op}: lists has rows of {lists.shape[1]}; expected {expected}")


def _why_not_lists(lists: Tensor) -> str | None:
    is_plain = lists.dim() == 2 and lists.dtype == torch.int32 and row_alignment(lists)
    return None if is_plain else "lists is not rows of adjacent int32"


class TopTokens(Op):
    """`scores` is `[queries, blocks]`, and a query sees the first `visible` tokens. NaN is the highest score."""

    name = "top_tokens"
    category = "attention"
    mutates = ("lists",)
    raw_ops = (RawOp(name, _empty_counts, is_public=False),)

    def reference(self, lists: Tensor, scores: Tensor, visible: Tensor, block_size: int) -> Tensor:
        columns = scores.shape[1]
        budget = lists.shape[1] // block_size
        seen = visible.long().clamp(0, (columns + 1) * block_size - 1)[:, None]
        blocks = seen // block_size
        numbers = torch.arange(columns, device=scores.device)
        best = scores.masked_fill(numbers >= blocks, -torch.inf).argsort(dim=1, descending=True, stable=True)
        # With the unfinished block after the chosen ones, every token that is not seen comes after those that are.
        padded = torch.nn.functional.pad(best[:, :budget], (0, max(budget - columns, 0) + 1), value=columns)
        chosen = padded.minimum(blocks).sort(1).values
        tokens = (chosen[..., None] * block_size + torch.arange(block_size, device=scores.device)).flatten(1)[:, :-1]
        counts = seen - (blocks - budget).clamp(min=0) * block_size
        lists.copy_(tokens.where(torch.arange(lists.shape[1], device=scores.device) < counts, -1))
        return counts[:, 0].int()

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_counts(*arguments)

    def validate(self, lists: Tensor, scores: Tensor, visible: Tensor, block_size: int) -> None:  # type: ignore[override]
        check_rank(self.name, "scores", scores, "queries", "blocks")
        check_tensor(self.name, "scores", scores, scores.shape, scores, floats=True)
        check_tensor(self.name, "visible", visible, scores.shape[:1], scores, integers=True)
        _check_lists(self.name, lists, scores, block_size)

    def route(self, card: Card, lists: Tensor, scores: Tensor, *rest: Any) -> Decision:
        if scores.dim() != 2 or not scores.is_floating_point() or scores.element_size() > 4:
            return to_torch("scores is not rows of floats of up to 32 bits")
        reason = _why_not_lists(lists) or _plan.top_unsupported(_top_problem(lists, scores, *rest))
        return to_torch(reason) if reason else _TOP

    def launch(self, decision: Decision, *arguments: Any) -> Tensor:
        lists, scores, visible, block_size = arguments
        return _top_tokens(lists, with_adjacent_elements(scores.float()), _as_kernel_integers(visible), block_size)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return [_plan.top_launch(card.arch, _top_problem(*arguments))]

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for budget, block_size in ((40, 1), (32, 4)):
            lists = torch.zeros(3, list_width(budget, block_size), dtype=torch.int32)
            yield lists, torch.randn(3, 300).to(dtype).float(), torch.tensor([299, 7, 102]).int(), block_size


class SelectTokens(Op):
    """A block's score is the sum over the heads of ReLU(q . the block's key), in fp32.

    `q` is `[queries, heads, head size]`, and `keys` is `[pages, page size, head size]`. Without a `page_table`, page s
    is the only one of sequence s. A page outside `keys` reads as zeros.

    A query sees its sequence up to its own position, within `seq_lens`, the tables and `max_tokens`, of which 0 is no
    bound. It sees nothing if its position is negative or its sequence does not exist. With a `slot_table` of
    `[sequences, positions]`, the lists hold its entries in place of positions.
    """

    name = "select_tokens"
    category = "attention"
    mutates = ("lists",)
    raw_ops = (RawOp(name, _empty_counts, is_public=False),)

    def reference(
        self, lists: Tensor, q: Tensor, keys: Tensor, page_table: Tensor | None, sequences: Tensor, positions: Tensor,
        seq_lens: Tensor | None, slot_table: Tensor | None, block_size: int, max_tokens: int,
    ) -> Tensor:  # fmt: skip
        most = _most_tokens(keys, page_table, slot_table, block_size, max_tokens)
        counts = _empty_counts(lists).zero_()
        lists.fill_(-1)
        for sequence in range(len(keys if page_table is None else page_table)):
            length = most if seq_lens is None else min(max(int(seq_lens[sequence]), 0), most)
            blocks = torch.arange(length // block_size, device=q.device)
            own_keys, _ = paged_rows(keys, page_table, torch.full_like(blocks, sequence), blocks)
            step = max(_MAX_PRODUCTS_AT_ONCE // max(len(blocks) * q.shape[1], 1), 1)
            for rows in (sequences == sequence).nonzero()[:, 0].split(step):
                products = q[rows].float() @ own_keys.float().T
                scores = products.where(products > 0, 0).sum(1)
                seen = positions[rows].long().clamp(max=length - 1) + 1
                chosen = lists.new_empty(len(rows), lists.shape[1])
                counts[rows] = TOP_TOKENS.reference(chosen, scores, seen, block_size)
                if slot_table is not None:
                    chosen[chosen >= 0] = slot_table[sequence, chosen[chosen >= 0].long()].to(chosen.dtype)
                lists[rows] = chosen
        return counts

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_counts(*arguments)

    def validate(self, lists: Tensor, q: Tensor, keys: Tensor, *rest: Any) -> None:
        page_table, sequences, positions, seq_lens, slot_table, block_size, max_tokens = rest
        name = self.name
        check_rank(name, "q", q, "queries", "heads", "head size")
        check_rank(name, "keys", keys, "pages", "page size", "head size")
        check_tensor(name, "q", q, q.shape, q, floats=True)
        check_tensor(name, "keys", keys, (*keys.shape[:2], q.shape[2]), q, floats=True)
        check_table(name, "page_table", page_table, q)
        sequence_count = (keys if page_table is None else page_table).shape[0]
        check_table(name, "slot_table", slot_table, q, sequence_count)
        check_tensor(name, "sequences", sequences, q.shape[:1], q, integers=True)
        check_tensor(name, "positions", positions, q.shape[:1], q, integers=True)
        if seq_lens is not None:
            check_tensor(name, "seq_lens", seq_lens, (sequence_count,), q, integers=True)
        _check_lists(name, lists, q, block_size)
        if max_tokens < 0:
            raise ArgumentError(f"{name}: max_tokens is {max_tokens}; expected the most tokens that a query sees, or 0")

    def route(self, card: Card, lists: Tensor, q: Tensor, keys: Tensor, *rest: Any) -> Decision:
        page_table, _, _, _, slot_table, *_ = rest
        if q.dim() != 3 or keys.dim() != 3 or any(t is not None and t.dim() != 2 for t in (page_table, slot_table)):
            return to_torch("q, the keys or a table has the wrong shape")
        reason = _why_not_lists(lists) or _plan.selection_unsupported(_selection_problem(lists, q, keys, *rest))
        return to_torch(reason) if reason else _SELECT

    def launch(self, decision: Decision, lists: Tensor, q: Tensor, keys: Tensor, *rest: Any) -> Tensor:
        page_table, sequences, positions, seq_lens, slot_table, *sizes = rest
        page_table, seq_lens, slot_table = (t if t is None else as_int32(t) for t in (page_table, seq_lens, slot_table))
        queries = as_int32(sequences), _as_kernel_integers(positions)
        return _select_tokens(lists, with_aligned_rows(q), keys, page_table, *queries, seq_lens, slot_table, *sizes)

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        _, _, keys, page_table, *_ = arguments
        sequences = len(keys if page_table is None else page_table)
        return _plan.selection_launches(card.arch, _selection_problem(*arguments), sequences)

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """Small integers give exact scores, so that the order of a sum can't change the choice."""
        sequences = torch.tensor([0, 0, 0, 0, 1, 1, -1]).int()
        positions = torch.tensor([596, 597, 598, 599, 9, 430, -1])
        lists = torch.zeros(7, list_width(32, 4), dtype=torch.int32)
        q, keys = (torch.randint(-3, 4, shape).to(dtype) for shape in ((7, 4, 128), (2, 150, 128)))
        yield lists, q, keys, None, sequences, positions.int(), None, torch.randperm(1200).int().view(2, -1), 4, 0
        q, keys = (torch.randint(-3, 4, shape).to(dtype) for shape in ((7, 3, 200), (26, 12, 200)))
        pages = torch.randperm(26).int().view(2, -1)
        yield lists.clone(), q, keys, pages, sequences, positions, torch.tensor([600, 431]).int(), None, 4, 600


def _as_kernel_integers(tensor: Tensor) -> Tensor:
    return with_adjacent_elements(tensor) if tensor.dtype == torch.int64 else as_int32(tensor)


def _most_tokens(
    keys: Tensor, page_table: Tensor | None, slot_table: Tensor | None, block_size: int, max_tokens: int
) -> int:
    blocks = keys.shape[1] * (1 if page_table is None else page_table.shape[1])
    return _plan.most_seen_tokens(blocks, block_size, None if slot_table is None else slot_table.shape[1], max_tokens)


def _top_problem(lists: Tensor, scores: Tensor, visible: Tensor, block_size: int) -> _plan.TopProblem:
    most = _plan.most_seen_tokens(scores.shape[1], block_size, None, 0)
    return _plan.TopProblem(len(scores), lists.shape[1], block_size, most)


def _selection_problem(lists: Tensor, q: Tensor, keys: Tensor, *rest: Any) -> _plan.SelectionProblem:
    page_table, _, _, _, slot_table, block_size, max_tokens = rest
    queries, heads, head = q.shape
    most = _most_tokens(keys, page_table, slot_table, block_size, max_tokens)
    top = _plan.TopProblem(queries, lists.shape[1], block_size, most)
    return _plan.SelectionProblem(top, q.dtype, keys.dtype, heads, head, row_alignment(keys))


TOP_TOKENS = register(TopTokens())
SELECT_TOKENS = register(SelectTokens())
