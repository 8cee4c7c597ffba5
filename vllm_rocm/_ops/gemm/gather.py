"""Looks up rows of a quantized weight, as an embedding does."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.trace import Route
from vllm_rocm._weights import nibbles
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.spec import sample_specs, two_level_specs
from vllm_rocm._weights.tiling import TILE_ROWS

_ONE_LAUNCH = Decision(Route("gather_rows", "only the rows that the ids name are dequantized"))
_gather_rows = PRIVATE.gather_rows.default


def gather_rows(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """`[*ids.shape, k]`, with each value rounded once.

    It never waits for a card, so there an id that the weight lacks gives a row of NaN. On the host it raises.
    """
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"the ids are {ids.dtype}; expected int32 or int64")
    if ids.is_cpu and not torch.compiler.is_compiling() and ((ids < 0) | (ids >= weight.m)).any():
        raise IndexError(f"an id is out of range for the {weight.m} rows of the embedding")
    rows = GATHER_ROWS(ids.flatten(), *weight.operands, weight.k, dtype)
    if weight.order is not None:
        rows = rows[:, weight.order.argsort()]
    return rows.view(*ids.shape, weight.k)


def _empty_result(ids: Tensor, packing: int, tiles: Tensor, m: int, k: int, dtype: torch.dtype) -> Tensor:
    return tiles.new_empty(ids.shape[0], k, dtype=dtype)


def _problem(ids: Tensor, packing: int, tiles: Tensor, m: int, k: int, dtype: torch.dtype) -> _plan.GemmProblem:
    layout = WeightLayout.of(PackedWeight(packing, tiles, m, k))._replace(m=len(ids))
    return layout.problem(layout.traits.dequantize_op, dtype, 1)


class GatherRows(Op):
    name = "gather_rows"
    category = "fused"
    raw_ops = (RawOp(name, is_public=False),)

    def reference(self, ids: Tensor, packing: int, tiles: Tensor, m: int, k: int, dtype: torch.dtype) -> Tensor:
        rows = _empty_result(ids, packing, tiles, m, k, dtype)
        for slab in nibbles.slabs(len(ids), TILE_ROWS * k):
            own = ids[slab].clamp(0, m - 1)
            chosen = PackedWeight(packing, tiles.index_select(0, own // TILE_ROWS), TILE_ROWS * len(own), k)
            places = TILE_ROWS * torch.arange(len(own), device=ids.device) + own % TILE_ROWS
            rows[slab] = chosen.dequantize(dtype)[places].where((own == ids[slab])[:, None], torch.nan)
        return rows

    def fake(self, *arguments: Any) -> Tensor:
        return _empty_result(*arguments)

    def route(self, card: Card, *arguments: Any) -> Decision:
        reason = _plan.gemm_unsupported(card.arch, _problem(*arguments))
        return to_torch(reason) if reason else _ONE_LAUNCH

    def launch(self, decision: Decision, ids: Tensor, packing: int, tiles: Tensor, m: int, *rest: Any) -> Tensor:
        rows = _empty_result(ids, packing, tiles, m, *rest)
        _gather_rows(rows, ids.long().contiguous(), packing, tiles, m)
        return rows

    def planned_launches(self, card: Card, decision: Decision, *arguments: Any) -> list[_plan.PlannedLaunch]:
        return _plan.gemm_plans(card.arch, _problem(*arguments))[0].launches

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for spec in dict.fromkeys([*sample_specs(), *two_level_specs()]):
            k = spec.fitting(256)
            yield torch.randint(21, (7,)), *spec.random(21, k, dtype).operands, k, dtype


GATHER_ROWS = register(GatherRows())
