"""Rounds a dense table on the CPU, one shard at a time."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_rocm._weights import int4_packing
from vllm_rocm._weights.checks import require_finite_matrix
from vllm_rocm._weights.fp8 import CODE_DTYPE
from vllm_rocm._weights.host.layouts import shard_prefix
from vllm_rocm._weights.nibbles import slabs
from vllm_rocm._weights.spec import WeightSpec


def host_table_bytes(spec: WeightSpec, m: int, k: int) -> int:
    """Once it is rounded. An int4 group has a scale of 16 bits and a zero point."""
    return m * k if spec.format == "fp8" else math.ceil(m * k * (4 + 20 / spec.group_size) / 8)


def rounded_shards(shards: Sequence[Tensor], spec: WeightSpec) -> Iterator[dict[str, Tensor]]:
    """The tensors of each shard in turn, in int4, or in fp8 with one scale for the table.

    Raises:
        ValueError: if a value is not finite.
    """
    scale = _fp8_scale(shards) if spec.format == "fp8" else None
    if scale is not None:
        yield {"weight_scale": torch.tensor([scale], dtype=torch.float32, device="cpu")}
    for index, shard in enumerate(shards):
        parts = _in_int4(shard, spec.group_size) if scale is None else {"weight": _in_fp8(shard, scale)}
        yield {shard_prefix(index) + name: tensor for name, tensor in parts.items()}


def _fp8_scale(shards: Sequence[Tensor]) -> float:
    """A power of two, so that a reader that applies it in 16 bits gets the same values."""
    largest = max(require_finite_matrix(shard)[1] for shard in shards)
    return 2.0 ** max(math.frexp(largest / torch.finfo(CODE_DTYPE).max)[1], -126)


def _in_fp8(shard: Tensor, scale: float) -> Tensor:
    codes = torch.empty_like(shard, dtype=CODE_DTYPE)
    for slab in slabs(*shard.shape):
        codes[slab] = shard[slab].float() / scale
    return codes


def _in_int4(shard: Tensor, group_size: int) -> dict[str, Tensor]:
    """The search for the least error would take ten times as long, which for such a table is an hour."""
    packed, scales, zeros, _ = int4_packing.from_float(shard, group_size, symmetric=False, least_error=False)
    return int4_packing.to_compressed_tensors(packed, scales, zeros)
