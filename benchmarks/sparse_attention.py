"""Flash-Next's sparse attention part by part, the top-k against torch's, and lists against masked SDPA."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.common import check, check_op, randn, table
from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.blocks.projection import Projection
from vllm_rocm._decode.cache.tables import block_table, table_width
from vllm_rocm._ops.attention.rope import random_angles, rotated
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments
from vllm_rocm._ops.sparse.indexer import INDEX_TOKENS
from vllm_rocm._ops.sparse.selection import SELECT_TOKENS, TOP_TOKENS, list_width
from vllm_rocm._runtime.timing import copies_for, microseconds
from vllm_rocm._transformers.attention.indexed import attend_to_indices

Q_HEADS = 24
KV_HEADS = 2
HEAD = 256
INDEX_HEADS = 4
INDEX_HEAD = 128
TURNING = 64
BLOCK_SIZE = 4
BUDGET = 2048
ATTENTION = Attention(Projection((), None, 0, False), HEAD, KV_HEADS, HEAD**-0.5, None, gated=True)

# Sequences, new tokens in each, and keys in each.
PASSES = (
    (1, 1, 1024),
    (1, 1, 4096),
    (1, 1, 32768),
    (1, 1, 262144),
    (1, 4, 32768),
    (8, 1, 32768),
    (1, 2048, 2048),
    (1, 4096, 4096),
    (1, 4096, 8192),
    (1, 4096, 12288),
    (1, 4096, 32768),
)
# Queries, blocks, the budget in tokens, and the block size.
CHOICES = ((1, 8192, 2048, 4), (1, 65536, 2048, 4), (1, 202752, 2048, 1), (256, 65536, 2048, 4))
# Queries, keys, query heads, KV heads, and the head sizes of keys and of values.
LISTS = (
    (1, 32768, 24, 2, 256, 256),
    (4096, 4096, 24, 2, 256, 256),
    (1, 32768, 16, 16, 192, 128),
    (4096, 4096, 16, 16, 192, 128),
)


class Caches(NamedTuple):
    k: Tensor
    v: Tensor
    index_rows: Tensor
    block_keys: Tensor


def pass_row(sequences: int, tokens: int, keys: int) -> list[object]:
    def new_caches() -> Caches:
        k, v = randn(2, sequences * keys, 1, KV_HEADS, HEAD)
        rows = randn(sequences * keys, 1, 1, INDEX_HEAD + TURNING)
        return Caches(k, v, rows, randn(sequences, keys // BLOCK_SIZE, INDEX_HEAD))

    read_bytes = sequences * (4 * KV_HEADS * HEAD * min(keys, BUDGET) + 2 * INDEX_HEAD * keys // BLOCK_SIZE)
    copies = [new_caches() for _ in range(copies_for(read_bytes) if tokens <= 32 else 2)]
    rows = sequences * tokens
    projected = [randn(rows, heads * HEAD) for heads in (2 * Q_HEADS, KV_HEADS, KV_HEADS)]
    x = projected[0]
    numbers = torch.arange(sequences + 1, dtype=torch.int32, device=x.device)
    slot_table = block_table(None, numbers[:-1], table_width(keys), None)
    slots = slot_table[:, keys - tokens : keys].flatten().contiguous()
    angles = random_angles(rows, TURNING).to(x.device)
    lengths = torch.full_like(numbers[:-1], keys)
    batch = Batch(x, numbers * tokens, lengths, numbers[:-1], new_counters(x.device), [angles], [], tokens <= 16)
    new = randn(rows, INDEX_HEADS, INDEX_HEAD), randn(rows, INDEX_HEAD), angles, *randn(2, INDEX_HEAD), 1e-6, 1.0

    def index_call(caches: Caches) -> Arguments:
        return *new, caches.index_rows, caches.block_keys, slot_table, slots, batch.starts, lengths, BLOCK_SIZE

    check_op(INDEX_TOKENS, *index_call(copies[0]))
    q, *places = INDEX_TOKENS(*index_call(copies[0]))
    lists, expected = slots.new_empty(2, rows, list_width(BUDGET, BLOCK_SIZE))

    def select_call(caches: Caches) -> Arguments:
        return q, caches.block_keys, None, *places, None, slot_table, BLOCK_SIZE, 0

    counts = SELECT_TOKENS(lists, *select_call(copies[0]))
    check(counts, SELECT_TOKENS.reference(expected, *select_call(copies[0])))
    # The order of a sum may swap two blocks whose scores nearly tie.
    if (lists != expected).any(1).float().mean() > 0.01:
        raise SystemExit("a choice of blocks is wrong")

    def attend(caches: Caches) -> Tensor:
        return ATTENTION.attend(projected, (caches.k, caches.v, slot_table, slots), batch, (lists, counts))

    out = attend(copies[0])
    own_q, gate = x[-1].view(Q_HEADS, 2, HEAD).float().unbind(1)
    k, v = (cache[lists[-1, : counts[-1]].long()].float().permute(1, 2, 0, 3) for cache in copies[0][:2])
    own_q = rotated(own_q[None], angles[-1:], False)[:, :, None]
    check(
        out[-1],
        (F.scaled_dot_product_attention(own_q, k, v, enable_gqa=True)[0, :, 0] * gate.sigmoid()).flatten(),
        1e-2,
    )

    attention = microseconds(attend, copies, 7)
    indexer = microseconds(lambda caches: INDEX_TOKENS(*index_call(caches)), copies, 7)
    choice = microseconds(lambda caches: SELECT_TOKENS(lists, *select_call(caches)), copies, 7)
    return [f"{sequences} x {tokens}", keys, indexer, choice, attention, indexer + choice + attention]


def choice_row(queries: int, blocks: int, budget: int, block_size: int) -> list[object]:
    """The scores have just been written, so they are timed in the cache."""
    scores = randn(queries, INDEX_HEADS, blocks, dtype=torch.float32).relu().sum(1)
    lists, expected = scores.new_empty(2, queries, list_width(budget, block_size), dtype=torch.int32)
    visible = torch.full_like(lists[:, 0], blocks * block_size)
    TOP_TOKENS(lists, scores, visible, block_size)
    TOP_TOKENS.reference(expected, scores, visible, block_size)
    if not torch.equal(lists, expected):
        raise SystemExit("a choice of blocks is wrong")
    ours = microseconds(lambda each: TOP_TOKENS(lists, each, visible, block_size), [scores])
    theirs = microseconds(lambda each: each.topk(budget // block_size, sorted=False), [scores])
    return [queries, f"{budget // block_size} of {blocks}", ours, theirs]


def lists_row(queries: int, keys: int, q_heads: int, kv_heads: int, head: int, value_head: int) -> list[object]:
    def masked(caches: tuple[Tensor, Tensor]) -> Tensor:
        k, v = (cache.repeat_interleave(q_heads // kv_heads, 1) if q_heads > kv_heads else cache for cache in caches)
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)[0]

    def listed(caches: tuple[Tensor, Tensor]) -> Tensor:
        return attend_to_indices(q, *caches, indices[None], head**-0.5, None, None)

    q = randn(1, q_heads, queries, head)
    count = copies_for(2 * BUDGET * kv_heads * (head + value_head)) if queries == 1 else 2
    copies = [(randn(1, kv_heads, keys, head), randn(1, kv_heads, keys, value_head)) for _ in range(count)]
    positions = torch.arange(keys, device=q.device)
    is_earlier = positions <= positions[-queries:, None]
    scores, indices = randn(queries, keys, dtype=torch.float32).where(is_earlier, -torch.inf).topk(BUDGET)
    mask = torch.zeros_like(is_earlier).scatter_(1, indices, True) & is_earlier
    indices = indices.where(scores.isfinite(), -1).int()
    check(listed(copies[0]), masked(copies[0]), 1e-2)
    times = (microseconds(call, copies, 3) for call in (listed, masked))
    return [queries, keys, f"{q_heads}/{kv_heads} x {head}", *times]


def main() -> None:
    header = ["sequences x tokens", "keys", "indexer", "scores and top-k", "attention", "together"]
    table("A layer of Flash-Next, bf16, microseconds", header, [pass_row(*case) for case in PASSES])
    header = ["queries", "blocks", "ours", "torch.topk"]
    table("The top-k alone, microseconds", header, [choice_row(*case) for case in CHOICES])
    header = ["queries", "keys", "heads", "ours", "masked SDPA"]
    table("Attention to 2048 indices, bf16, microseconds", header, [lists_row(*case) for case in LISTS])
