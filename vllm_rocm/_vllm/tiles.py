"""Keeps a packed weight in the parameters that vLLM loaded it into."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from vllm_rocm._weights.packed import PackedWeight


class TilesInLayer(NamedTuple):
    """A packed weight, with the name of its tiles in place of the tensor."""

    name: str
    packing: int
    m: int
    k: int
    exceeds_fp16: bool

    @classmethod
    def put(cls, layer: Any, weight: PackedWeight, name: str, *emptied: str) -> "TilesInLayer":
        """The tiles replace the parameter `name`. `emptied` are the others that they hold, widest dtype first.

        To reload a layer, vLLM writes each loaded tensor where its parameter starts. So the emptied parameters start
        within the tiles, one after the other, and a reload needs no memory and moves nothing that a graph reads.
        """
        start = getattr(layer, name).nbytes if emptied else 0
        replace_parameter(layer, name, weight.data)
        tiles: Tensor = getattr(layer, name).data
        for parameter in (getattr(layer, other) for other in emptied):
            offset = (tiles.storage_offset() + start) // parameter.element_size()
            start += parameter.nbytes
            parameter.data = parameter.new_empty(0).set_(tiles.untyped_storage(), offset, (0,))
        return cls(name, weight.packing, weight.m, weight.k, weight.exceeds_fp16)

    def of(self, layer: Any) -> PackedWeight:
        """It is read at each call, because vLLM may move or replace a parameter."""
        return PackedWeight(self.packing, getattr(layer, self.name).data, self.m, self.k, None, self.exceeds_fp16)
