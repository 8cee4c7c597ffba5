"""Rounds a model's dense weights to the formats that a recipe has chosen."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._transformers.layers.embeddings import rows_like
from vllm_rocm._transformers.layers.host_tables import install_host_table, round_host_table
from vllm_rocm._transformers.layers.recipes import Formats
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights
from vllm_rocm._transformers.layers.tables import (
    is_unscaled_fp8,
    per_layer_embedding,
    per_layer_table_holders,
    round_table,
    table_holders,
)
from vllm_rocm._weights import int4_rounding
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.checks import require_finite_matrix
from vllm_rocm._weights.fp8 import Fp8Weight
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.nibbles import slabs
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.row_major import WHOLE_ROW
from vllm_rocm._weights.spec import WeightSpec

RoundWeight = Callable[..., QuantizedWeight]  # It takes `weight` and `spec`.


def round_weight(weight: Tensor, spec: WeightSpec) -> QuantizedWeight:
    if spec.format == "int8":
        return _round_to_int8(weight, spec.group_size)
    # Eight rows share a word of zero points. Where vLLM merges layers that end inside a word, it loses that word.
    return Int4Weight.from_float(weight, spec.group_size, symmetric=len(weight) % 8 != 0, least_error=True)


def is_rounded_format(weight: object) -> bool:
    """Whether some recipe gives a weight this format."""
    is_int8 = isinstance(weight, BlockWeight) and weight.type_name == "int8"
    return is_int8 or isinstance(weight, Int4Weight) or is_rounded_table(weight)


def _round_to_int8(weight: Tensor, group_size: int) -> BlockWeight:
    """It is symmetric, which is all that vLLM's kernels for AMD take in 8 bits."""
    weight, largest = require_finite_matrix(weight)
    m, k = weight.shape
    # A scale is 1/127 of its group's largest value, and fp16 is coarse below 2^-14.
    dtype = weight.dtype if weight.dtype in HALVES else torch.float16 if 2**-4 <= largest <= 2**15 else torch.bfloat16
    codes = torch.empty(m, k, dtype=torch.uint8, device=weight.device)
    scales = []
    for slab in slabs(m, k):
        groups = weight[slab].float().unflatten(1, (-1, k if group_size == WHOLE_ROW else group_size))
        grid = int4_rounding.full_grid(groups, dtype, symmetric=True, bits=8)
        codes[slab] = grid.codes(groups).flatten(1)
        scales.append(grid.scale[..., 0])
    return BlockWeight.from_integers(codes, 8, torch.cat(scales))


def round_model(model: Any, formats: Formats, round: RoundWeight = round_weight) -> list[str]:
    """Returns notices of what stays dense all the same.

    Raises:
        ValueError: if a weight is not finite. The model is then unchanged.
    """
    notices = []
    rounded = {}
    host_tables = {}
    slots = {name: Slot.named(model, name) for name in (*formats.layers, *formats.table, *formats.per_layer_table)}
    if offloaded := [name for name, slot in slots.items() if slot.weight.is_meta]:
        notices.append(
            f"{len(offloaded)} layers, such as {offloaded[0]}, stay dense because their weights are offloaded"
        )
    name = ""
    try:
        for name, spec in formats.layers.items():
            if not slots[name].weight.is_meta:
                rounded[name] = round(slots[name].matrix(), spec)
        for holders in (formats.table, formats.per_layer_table):
            if not holders or (name := holders[0]) in offloaded:
                continue
            has_a_head = not all(slots[holder].is_embedding for holder in holders)
            layers = [slots[each] for each in rounded]
            if _dtype_without(model, layers) != _dtype_without(model, [*layers, slots[name]]):
                notices.append(f"{name} stays dense, because transformers reads this model's dtype from it")
            elif (table := round_table(slots[name].matrix(), has_a_head=has_a_head)) is None:
                notices.append(f"{name} stays dense, because its values are too small or too large for fp8")
            else:
                rounded |= dict.fromkeys(holders, table)
        # A checkpoint needs a quantized layer to be taken for a quantized one.
        for name, spec in formats.host_tables.items() if rounded or quantized_weights(model) else ():
            if _takes_memory(model.get_submodule(name).weight):
                host_tables[name] = round_host_table(model, model.get_submodule(name), spec)
    except ValueError as error:
        raise ValueError(f"can't quantize {name or 'the layer'}: {error}") from None
    for name, weight in rounded.items():
        slots[name].install(weight)
    for name, host_table in host_tables.items():
        install_host_table(model.get_submodule(name), host_table)
    return notices


def _takes_memory(table: Any) -> bool:
    """A mapped table takes none, so rounding it would only cost some."""
    return not (table.is_meta if isinstance(table, Tensor) else table.is_mapped)


def _dtype_without(model: Any, slots: list[Slot]) -> torch.dtype | None:
    """A model's dtype is that of its first parameter of floats, and a quantized weight is no parameter."""
    gone = {id(slot.weight) for slot in slots}
    return next((each.dtype for each in model.parameters() if each.is_floating_point() and id(each) not in gone), None)


def is_rounded_table(weight: object) -> bool:
    return isinstance(weight, Fp8Weight) and is_unscaled_fp8(weight)


def _make_dense(model: Any, embedding: Any) -> bool:
    """Returns whether its table was one that a recipe rounded."""
    if not is_rounded_table(table := getattr(embedding, "weight", None)):
        return False
    dense = embedding.weight.dequantize().to(rows_like(embedding).dtype)
    for name in [name for name, weight in quantized_weights(model).items() if weight is table]:
        Slot.named(model, name).install_dense(dense)
    return True


@contextmanager
def table_made_dense(model: Any) -> Iterator[None]:
    """Within this, a table that a recipe rounded is a tensor. The rows that stay as they are lose nothing by it."""
    embeddings = model.get_input_embeddings(), per_layer_embedding(model)
    were_rounded = [_make_dense(model, embedding) for embedding in embeddings]
    if not any(were_rounded):
        yield
        return
    model.tie_weights()
    try:
        yield
    finally:
        table = table_holders(model) if were_rounded[0] else []
        for notice in round_model(model, Formats({}, table, per_layer_table_holders(model) if were_rounded[1] else [])):
            warnings.warn(f"vllm_rocm: {notice}", stacklevel=1)
