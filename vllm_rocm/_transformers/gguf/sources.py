"""Says how one of a model's tensors comes from a file's, without reading any."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._transformers.gguf.header import FileTensor

# From the numbers of the file's rows or columns, to those that the model has, in its order.
Pick = Callable[[Tensor], Tensor]


class FileRows(NamedTuple):
    """The rows of these tensors, one tensor after the other. Picking rows needs no unpacking."""

    tensors: tuple[FileTensor, ...]
    picks: tuple[Pick, ...] = ()
    pick_columns: Pick | None = None

    def __add__(self, other: "FileRows") -> "FileRows":  # type: ignore[override]
        assert not self.picks and not other.picks
        return FileRows(self.tensors + other.tensors)

    def picked(self, pick: Pick) -> "FileRows":
        return self._replace(picks=(*self.picks, pick))

    def between(self, start: int, stop: int) -> "FileRows":
        return self.picked(lambda rows: rows[start:stop])

    @property
    def types(self) -> set[str]:
        return {tensor.type for tensor in self.tensors}

    @property
    def width(self) -> int:
        return self.tensors[0].row_width

    def row_numbers(self, device: str = "cpu") -> Tensor:
        rows = torch.arange(sum(tensor.rows for tensor in self.tensors), device=device)
        for pick in self.picks:
            rows = pick(rows)
        return rows

    def column_numbers(self) -> Tensor | None:
        return None if self.pick_columns is None else self.pick_columns(torch.arange(self.width, device="cpu"))


class Computed(NamedTuple):
    """A dense tensor. `compute` takes the values of each input as a float32 matrix. Integers stay integers."""

    compute: Callable[..., Tensor]
    inputs: tuple[FileRows, ...]

    @property
    def tensors(self) -> tuple[FileTensor, ...]:
        return tuple(tensor for rows in self.inputs for tensor in rows.tensors)


Source = FileRows | Computed


def swapped(outer: int, inner: int) -> Pick:
    """The file has `outer` groups of `inner` runs. The model has the first run of each group, then the second."""
    return lambda rows: rows.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten()


def less_one(weight: FileRows) -> Computed:
    """For a norm that multiplies by 1 + weight. The file holds that sum."""
    return Computed(lambda values: values - 1, (weight,))


class FileBlock:
    """The tensors of one layer, or those outside the layers, by the rest of their names."""

    def __init__(self, tensors: Mapping[str, FileTensor], prefix: str = "") -> None:
        self._tensors = tensors
        self._prefix = prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def tensor(self, name: str) -> FileTensor:
        if name not in self:
            raise ValueError(f"it has no tensor {self._prefix}{name}")
        return self._tensors[self._prefix + name]

    def rows(self, name: str, *shape: int) -> FileRows:
        tensor = self.tensor(name)
        if _without_ones(tensor.shape) != _without_ones(shape) or math.prod(shape[:-1]) not in (1, tensor.rows):
            raise ValueError(f"{tensor.name} is {list(tensor.shape)}, and the file's keys make it {list(shape)}")
        return FileRows((tensor,))


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
