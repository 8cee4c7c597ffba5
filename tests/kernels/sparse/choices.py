"""The lists that a choice of blocks must give, worked out one query at a time in plain Python."""

import math

import torch

from vllm_rocm._ops.sparse.selection import list_width


def new_lists(queries, budget, block_size, device):
    return torch.full((queries, list_width(budget, block_size)), -7, dtype=torch.int32, device=device)


def expected_lists(scores, visible, budget, block_size):
    """`scores` has a row for each query, and `visible` its count of tokens."""
    rows = []
    for row, seen in zip(scores, visible, strict=True):
        blocks = seen // block_size
        values = row[:blocks].tolist()
        ranked = sorted(range(blocks), key=lambda b: (0, 0, b) if math.isnan(values[b]) else (1, -values[b], b))
        chosen = sorted(ranked[: budget // block_size])
        tokens = [block * block_size + i for block in chosen for i in range(block_size)]
        tokens += range(blocks * block_size, seen)
        rows.append(tokens + [-1] * (list_width(budget, block_size) - len(tokens)))
    return torch.tensor(rows, dtype=torch.int32)


def assert_lists(lists, counts, expected):
    assert torch.equal(lists.cpu(), expected)
    assert torch.equal(counts.cpu(), (expected >= 0).sum(1).int())
