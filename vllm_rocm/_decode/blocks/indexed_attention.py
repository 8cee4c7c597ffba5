"""The first half of a layer whose attention sees only the tokens that an indexer chooses.

    q, k, v and the index heads | the index queries + the indexer's caches | scores | top-k | attention

Attention is the plain block's, over each token's own list. While the table is no wider than a list, there are no scores
and attention is dense. The ops decide that, since a replay may have another table than its trace had.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.blocks.projection import Projection, Residual, has_many_tokens
from vllm_rocm._ops.gemm.fused_linear import Linear
from vllm_rocm._ops.sparse.indexer import INDEX_TOKENS
from vllm_rocm._ops.sparse.selection import SELECT_TOKENS, list_width


class IndexedOperands(NamedTuple):
    """`PagedOperands`, and the indexer's caches as `IndexTokens` takes them."""

    k: Tensor
    v: Tensor
    table: Tensor
    slots: Tensor
    index_rows: Tensor
    block_keys: Tensor


class Indexer(NamedTuple):
    head: int
    q_weight: Tensor  # This and the next three describe the norms of its queries and of a block's key.
    k_weight: Tensor
    eps: float
    offset: float
    block_size: int
    budget: int  # In tokens.

    @property
    def list_width(self) -> int:
        return list_width(self.budget, self.block_size)


class IndexedAttention(NamedTuple):
    """Its input has been through a norm already."""

    attention: Attention
    index_qk: Projection  # To the index queries, and then one raw key.
    indexer: Indexer
    shared: Projection | None  # Attention's layers and the index's, if few tokens take them in one launch.
    window: None = None
    split_norm: None = None

    @classmethod
    def of(cls, attention: Attention, index: Linear, indexer: Indexer) -> "IndexedAttention":
        shared = Projection.of([*attention.qkv.linears, index])
        return cls(attention, Projection.of([index]), indexer, shared if shared.shares_a_launch else None)

    def can_rotate(self, widths: Sequence[int]) -> bool:
        return self.attention.can_rotate(widths) and widths[self.attention.rotation] <= self.indexer.head

    def token_bytes(self) -> int:
        return self.attention.token_bytes() + 4 * self.index_qk.rows + 4 * self.indexer.list_width

    def __call__(self, stream: Residual, operands: Any, batch: Batch) -> Tensor:
        k_cache, v_cache, table, slots, index_rows, block_keys = operands
        indexer = self.indexer
        if self.shared is None or has_many_tokens(stream.x):
            *projected, index_heads = *self.attention.qkv.apart(stream), self.index_qk(stream.x)
        else:
            *projected, index_heads = self.shared.apart(stream)
        heads = index_heads.unflatten(1, (-1, indexer.head))
        new = heads[:, :-1], heads[:, -1], batch.angles[self.attention.rotation]
        norms = indexer.q_weight, indexer.k_weight, indexer.eps, indexer.offset
        places = table, slots, batch.starts, batch.lengths
        q, sequences, positions = INDEX_TOKENS(*new, *norms, index_rows, block_keys, *places, indexer.block_size)
        lists = q.new_empty(len(q), indexer.list_width, dtype=torch.int32)
        counts = SELECT_TOKENS(lists, q, block_keys, None, sequences, positions, None, table, indexer.block_size, 0)
        return self.attention.attend(projected, (k_cache, v_cache, table, slots), batch, (lists, counts))
