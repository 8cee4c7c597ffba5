"""A quantized weight as files and state dicts hold it, and the table of the formats that it can have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._weights import nibbles

WHOLE_ROW = -1  # As a group size.

TRAITS = {traits.name: traits for traits in _plan.formats()}


class RowMajorWeight(NamedTuple):
    """An `[m, k]` matrix of codes and scales, row by row.

    Attributes:
        format: The id of its format.
        codes: A row for each of the matrix's.
        scales: A column for each group, and a row for each row, for each block of rows, or for all.
        zeros: int32 `[m / 8, groups]`, the zero points of a format that has any.
        order: int32 `[k]`, the original column of each column of the codes, if act-order has moved them.
    """

    format: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None

    @property
    def k(self) -> int:
        return 8 * self.codes.element_size() * self.codes.shape[1] // FORMATS[self.format].weight_bits

    @property
    def group_size(self) -> int:
        traits = FORMATS[self.format].traits
        groups = self.scales.shape[1]
        return traits.group_size or (self.k if groups == 1 else traits.block_size or self.k // groups)

    def row_scales(self, rows: Tensor) -> Tensor:
        """The scales of each of these rows."""
        if len(self.scales) == len(self.codes):
            return self.scales[rows]
        return self.scales[rows // FORMATS[self.format].block_size % len(self.scales)]

    def with_rows(self, rows: Tensor) -> "RowMajorWeight":
        """A copy that has these rows, in their order."""
        zeros = self.zeros
        if zeros is not None:
            zeros = nibbles.pack_zeros(nibbles.unpack_zeros(zeros, len(self.codes))[rows])
        codes = self.codes.view(torch.uint8)[rows].view(self.codes.dtype)
        return RowMajorWeight(self.format, codes, self.row_scales(rows), zeros, self.order)

    def decode(self) -> Tensor:
        """The values in fp32, in the order of the codes."""
        return FORMATS[self.format].decode(self)


@dataclass(eq=False)
class Format:
    """What Python knows of a quantized format. Its id and its limits come from its line in `gemm/formats/list.h`.

    Attributes:
        name: That of its line.
        label: What messages call it.
        code_dtype: That of a RowMajorWeight's codes.
        decode: Gives the fp32 values of a few rows.
        random: Makes a weight whose values are about one, from m, k, the group size, the tokens' dtype and a device.
        module: Makes its QuantizedWeight, which validates the tensors.
        choices: The names that `--weights` takes, each with its group size.
        category: Under which `vllm-rocm check` reports it.
    """

    name: str
    label: str
    code_dtype: torch.dtype
    decode: Callable[[RowMajorWeight], Tensor]
    random: Callable[[int, int, int, torch.dtype, str], RowMajorWeight]
    module: Callable[[RowMajorWeight], Any]
    category: str
    choices: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.traits = TRAITS[self.name]
        # torch.compile can read these, and can't read a C++ object.
        self.id = self.traits.id
        self.weight_bits = self.traits.weight_bits
        self.block_size = self.traits.block_size


FORMATS: dict[int, Format] = {}


def register(format: Format) -> Format:
    FORMATS[format.id] = format
    return format


def random_integers(*shape: int, dtype: torch.dtype, device: str, within: range | None = None) -> Tensor:
    """Any value of the dtype, unless `within` narrows that."""
    within = within or range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    return torch.empty(shape, dtype=dtype, device=device).random_(within.start, within.stop)
