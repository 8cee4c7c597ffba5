"""Joins quantized weights of one kind, row after row."""

import copy
from collections.abc import Sequence

from vllm_rocm._weights.block.weight import BlockWeight, stacked
from vllm_rocm._weights.packed import joined_tiles
from vllm_rocm._weights.quantized import QuantizedWeight


def stacked_rows(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Raises ValueError if they differ in their format or layout."""
    blocks = [weight for weight in weights if isinstance(weight, BlockWeight)]
    if len(blocks) == len(weights):
        return stacked(blocks)
    packed = joined_tiles([weight._packed() for weight in weights])
    if packed is None:
        raise ValueError("weights that differ in layout, have act-order or end within a tile of rows can't be stacked")
    result = copy.copy(weights[0])
    result._keep(packed)
    return result
