"""The tables through which the sparse ops find a sequence's rows: their checks, and the look-up in plain torch."""

import torch
from torch import Tensor

from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._runtime.errors import ArgumentError


def check_rank(op: str, name: str, tensor: Tensor, *dimensions: str) -> None:
    if tensor.dim() != len(dimensions):
        raise ArgumentError(f"{op}: {name} has shape {list(tensor.shape)}; expected [{', '.join(dimensions)}]")


def check_table(op: str, name: str, table: Tensor | None, like: Tensor, rows: int | None = None) -> None:
    if table is not None:
        check_rank(op, name, table, "rows", "entries")
        check_tensor(op, name, table, table.shape if rows is None else (rows, table.shape[1]), like, integers=True)


def paged_rows(cache: Tensor, table: Tensor | None, sequences: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The rows with these numbers in these sequences, and whether each exists. One that does not is zeros.

    `cache` is `[pages, page size, ...]`. Without a table, page s is the only one of sequence s.
    """
    pages, size, *row_shape = cache.shape
    table = torch.arange(pages, device=cache.device)[:, None] if table is None else table
    sequences, numbers = torch.broadcast_tensors(sequences.long(), numbers.long())
    exists = (sequences >= 0) & (sequences < len(table)) & (numbers >= 0) & (numbers < table.shape[1] * size)
    if not pages * size * table.numel():
        return cache.new_zeros(*numbers.shape, *row_shape), torch.zeros_like(exists)
    page = table[sequences * exists, numbers * exists // size].long()
    exists &= (page >= 0) & (page < pages)
    rows = cache[page * exists, numbers % size]
    return rows.where(exists.view(*exists.shape, *[1] * len(row_shape)), rows.new_zeros(())), exists
