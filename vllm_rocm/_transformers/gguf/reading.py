"""Brings a source's bytes to a device. They pass through one small buffer, so the host never holds a whole tensor."""

import math
import os
from collections.abc import Callable, Iterator

import gguf
import torch
from torch import Tensor

from vllm_rocm._transformers.gguf.files import FLOAT_TYPES
from vllm_rocm._transformers.gguf.header import FileTensor, open_regular
from vllm_rocm._transformers.gguf.sources import Computed, FileBlock, FileRows, Source

_SLAB_VALUES = 1 << 24
_MAX_SMALL_VECTOR = 1 << 16


class SlabReader:
    """A file that is read, and not mapped, gives an error instead of a crash if it shrinks meanwhile."""

    def __init__(self, is_pinned: bool = False) -> None:
        self._is_pinned = is_pinned
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def blocks(self, source: FileRows, device: torch.device) -> Tensor:
        """Each row's bytes, with its columns in the file's order. The tensors are of one type."""
        return self._gathered(source, source.tensors[0].row_bytes, torch.uint8, device, lambda _, slab: slab)

    def values(self, source: Source, dtype: torch.dtype, device: torch.device) -> Tensor:
        if isinstance(source, Computed):
            result = source.compute(*(self.values(rows, torch.float32, device) for rows in source.inputs))
            return result.to(device, dtype if result.is_floating_point() else result.dtype)
        values = self._gathered(source, source.width, dtype, device, _decoded)
        columns = source.column_numbers()
        return values if columns is None else values[:, columns.to(device)]

    def _gathered(
        self, source: FileRows, width: int, dtype: torch.dtype, device: torch.device,
        decode: Callable[[FileTensor, Tensor], Tensor],
    ) -> Tensor:  # fmt: skip
        numbers = source.row_numbers()
        result = torch.empty(len(numbers), width, dtype=dtype, device=device)
        counts = [tensor.rows for tensor in source.tensors]
        places = numbers.new_full((sum(counts),), -1)  # Of the file's rows in the result.
        places[numbers] = torch.arange(len(numbers), device="cpu")
        for tensor, its_places in zip(source.tensors, places.split(counts), strict=True):
            for first, slab in self._slabs(tensor, its_places >= 0):
                wanted = its_places[first : first + len(slab)]
                rows = decode(tensor, slab).to(device).to(dtype)
                if (wanted.diff() == 1).all():
                    result[wanted[0] : wanted[-1] + 1] = rows
                else:
                    result.index_copy_(0, wanted.to(device), rows)
        return result

    def _slabs(self, tensor: FileTensor, is_wanted: Tensor) -> Iterator[tuple[int, Tensor]]:
        """The wanted rows, with the number of each slab's first. A slab holds until the next is asked for."""
        step = max(1, _SLAB_VALUES // tensor.row_width)
        edges = torch.nn.functional.pad(is_wanted, (1, 1)).diff().nonzero().view(-1, 2)
        with open_regular(tensor.path) as stream:
            for start, stop in edges.tolist():
                for first in range(start, stop, step):
                    slab = self._room(min(step, stop - first) * tensor.row_bytes)
                    _read_into(stream.fileno(), slab.numpy().data, tensor.start + first * tensor.row_bytes)
                    yield first, slab.view(-1, tensor.row_bytes)

    def _room(self, size: int) -> Tensor:
        if len(self._buffer) < size:
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned)
        return self._buffer[:size]


def small_vector(block: FileBlock, name: str, length: int) -> list[float]:
    """Factors that become part of a config."""
    if length > _MAX_SMALL_VECTOR:
        raise ValueError(f"the file's keys give {name} {length} values; expected at most {_MAX_SMALL_VECTOR}")
    factors = SlabReader().values(block.rows(name, length), torch.float32, torch.device("cpu")).flatten().tolist()
    if not all(0 < factor < math.inf for factor in factors):
        raise ValueError(f"{name} has values that are not finite and above 0")
    return factors


def _read_into(descriptor: int, buffer: memoryview, position: int) -> None:
    while buffer:
        count = os.preadv(descriptor, [buffer], position)
        if not count:
            raise ValueError("the file was cut short while it was being read")
        buffer = buffer[count:]
        position += count


def _decoded(tensor: FileTensor, slab: Tensor) -> Tensor:
    if tensor.type in FLOAT_TYPES:
        return slab.view(FLOAT_TYPES[tensor.type])
    return torch.from_numpy(gguf.dequantize(slab.numpy(), gguf.GGMLQuantizationType[tensor.type]))
