"""Packed sequences whose recurrent state lies in slots."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_rocm._ops.attention.kv_cache import check_tensor
from vllm_rocm._runtime.errors import ArgumentError


def check_sequences(op: str, like: Tensor, cu_seqlens: Tensor, slots: Tensor) -> None:
    if slots.dim() != 1:
        raise ArgumentError(f"{op}: slots has shape {list(slots.shape)}; expected [sequences]")
    check_tensor(op, "slots", slots, slots.shape, like, integers=True)
    check_tensor(op, "cu_seqlens", cu_seqlens, (slots.shape[0] + 1,), like, integers=True)


def live_sequences(tokens: int, state: Tensor, cu_seqlens: Tensor, slots: Tensor) -> Iterator[tuple[range, int]]:
    """The tokens and the slot of each sequence that is not skipped, clamped as the kernels clamp them."""
    spans = itertools.pairwise(cu_seqlens.long().clamp(0, tokens).tolist())
    for (first, end), slot in zip(spans, slots.tolist(), strict=True):
        if first < end and 0 <= slot < len(state):
            yield range(first, end), slot


def packed(lengths: Sequence[int], slots: Sequence[int], device: str = "cpu") -> tuple[Tensor, Tensor]:
    """`cu_seqlens` and `slots`."""
    starts = [0, *itertools.accumulate(lengths)]
    return torch.tensor(starts, dtype=torch.int32, device=device), torch.tensor(slots, dtype=torch.int32, device=device)
