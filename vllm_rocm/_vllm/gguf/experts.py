"""A layer of experts. Its gate, up and down may differ in type."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import set_weight_attrs

from vllm_rocm._ops.gemm.fused_linear import Linear
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import report, vllms_copy
from vllm_rocm._vllm.gguf.blocks import FileBlocks, columns_of, in_whole_blocks, type_name
from vllm_rocm._vllm.moe.storage import ExpertStorage
from vllm_rocm._vllm.tiles import TilesInLayer
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES
from vllm_rocm._weights.packed import PackedWeight

_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
_BLOCK_COLUMNS = {type.block_columns for type in GGUF_TYPES.values()}


class GgufStorage(ExpertStorage):
    """The GGUF plugin's loaders give a gate and its up one type, so the blocks wait in this object instead.

    Where a rank's share of the width cuts a block of down, the rank holds that block, and rows of zeros in gate and up.
    """

    checkpoint = "gguf"
    is_loaded_by_vllm = False

    def __init__(self, method: Any) -> None:
        moe = method.moe
        if moe.has_bias:
            raise UnsupportedError("GGUF's experts have a bias")
        width = moe.intermediate_size_per_partition
        self.whole_width = width * moe.tp_size
        self.share = range(moe.tp_rank * width, (moe.tp_rank + 1) * width)
        # Down's type may come last, so this is the longest block that it can have.
        block_columns = max((size for size in _BLOCK_COLUMNS if self.whole_width % size == 0), default=1)
        self.held = in_whole_blocks(self.share, block_columns)
        self.types: dict[str, str] = {}
        self.loaded: dict[str, FileBlocks] = {}
        self.counts = dict.fromkeys(_PROJECTIONS, 0)  # Of the experts that are loaded.
        self.tiles: dict[str, TilesInLayer] = {}

    def prepare_parameters(self, layer: Any) -> None:
        for side in ("w13", "w2"):
            for name, loader in (("qweight", self._load_blocks), ("qweight_type", self._load_type)):
                parameter = nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
                set_weight_attrs(parameter, {"weight_loader": functools.partial(loader, layer)})
                layer.register_parameter(f"{side}_{name}", parameter)

    def convert(self, layer: Any, side: str) -> None:
        parts = {"w2": self._take(layer, "w2")} if side == "w2" else self._gate_and_up(layer)
        for name, blocks in parts.items():
            weight = blocks.packed(layer.layer_name, is_beside_another_type=len(parts) > 1)
            if len(parts) > 1 and not weight.is_two_level:
                report.warn("vllm_rocm computes some experts in torch, slowly: their MXFP4 scales are too far apart.")
            self.tiles[name] = TilesInLayer.put(layer, weight, self.codes_name(name))

    def codes_name(self, side: str) -> str:
        return f"{side}_qweight"

    def loaded_codes(self, layer: Any, side: str) -> Tensor:
        vllms_copy.refuse("experts")

    def projection(self, layer: Any, side: str) -> Linear:
        return Linear(self.tiles[side].of(layer))

    def up(self, layer: Any) -> PackedWeight | None:
        return self.tiles["w3"].of(layer) if "w3" in self.tiles else None

    def _gate_and_up(self, layer: Any) -> dict[str, FileBlocks]:
        gate = self._take(layer, "w1")
        up = self._take(layer, "w3")
        if gate.type == up.type:
            self.tiles.pop("w3", None)
            return {"w13": gate._replace(data=torch.cat([gate.data, up.data], 1))}
        return {"w13": gate, "w3": up}

    def _take(self, layer: Any, shard_id: str) -> FileBlocks:
        if (count := self.counts[shard_id]) != layer.local_num_experts:
            name = _name_of(layer, shard_id)
            raise ValueError(f"the GGUF file has {name} for {count} of the {layer.local_num_experts} experts")
        self.counts[shard_id] = 0
        return self.loaded.pop(shard_id)

    def _load_type(
        self, layer: Any, param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, *_: Any, **__: Any
    ) -> bool:
        """It comes once, under the first expert's name."""
        self.types[shard_id] = type_name(_name_of(layer, shard_id), loaded_weight)
        return True

    def _load_blocks(
        self,
        layer: Any,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        **_: Any,
    ) -> bool:
        place = expert_id if layer.expert_map is None else int(layer.expert_map[expert_id])
        if place < 0:
            return False
        blocks = FileBlocks(self.types[shard_id], loaded_weight)
        own = self._own(_name_of(layer, shard_id), blocks, layer.hidden_size, is_down=shard_id == "w2")
        if shard_id not in self.loaded:
            self.loaded[shard_id] = blocks._replace(data=param.new_empty(layer.local_num_experts, *own.shape))
        self.loaded[shard_id].data[place] = own
        self.counts[shard_id] += 1
        return True

    def _own(self, name: str, blocks: FileBlocks, hidden: int, *, is_down: bool) -> Tensor:
        """This rank's share of one expert's projection."""
        m = hidden if is_down else self.whole_width
        if len(blocks.data) != m:
            raise ValueError(f"the GGUF file's {name} has {len(blocks.data)} rows, and the model's config gives it {m}")
        if is_down:
            return columns_of(name, blocks, self.whole_width, self.held)
        rows = columns_of(name, blocks, hidden, range(hidden))[self.share.start : self.share.stop]
        return nn.functional.pad(rows, (0, 0, self.share.start - self.held.start, self.held.stop - self.share.stop))


def _name_of(layer: Any, shard_id: str) -> str:
    return f"{layer.layer_name}.{_PROJECTIONS[shard_id]}"
