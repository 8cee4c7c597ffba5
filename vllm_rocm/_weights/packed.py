"""The one description of a weight that the ops take, and the table of the formats that it can have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._weights import nibbles

DENSE_ID = 0
WHOLE_ROW = -1  # As a group size.

# A range of rows that starts at a multiple of this shares no scale and no word of zero points with the rows before it.
ROW_MULTIPLE = 128

TRAITS = {traits.name: traits for traits in _plan.formats()}


class PackedWeight(NamedTuple):
    """An `[m, k]` matrix as plain values. The private ops take the first four.

    Attributes:
        format: The id of its format.
        codes: A row for each of the matrix's. A dense weight's codes are its values.
        scales: A column for each group, and a row for each row or block of rows.
        zeros: int32 `[m / 8, groups]`, the zero points of a format that has any.
        order: int32 `[k]`, the original column of each column of the codes, if act-order has moved them.
        exceeds_fp16: Whether a value could overflow if it were rounded to fp16.
    """

    format: int
    codes: Tensor
    scales: Any = None
    zeros: Tensor | None = None
    order: Tensor | None = None
    exceeds_fp16: bool = False

    @property
    def operands(self) -> tuple[int, Tensor, Tensor | None, Tensor | None]:
        return self.format, self.codes, self.scales, self.zeros

    @property
    def is_dense(self) -> bool:
        return self.format == DENSE_ID

    @property
    def k(self) -> int:
        columns = self.codes.shape[-1]
        return columns if self.is_dense else 8 * self.codes.element_size() * columns // FORMATS[self.format].weight_bits

    @property
    def group_size(self) -> int:
        return FORMATS[self.format].traits.group_size_of(self.k, self.scales.shape[1])

    def in_column_order(self, x: Tensor) -> Tensor:
        """The tokens, with their columns in the order of the codes'."""
        return x if self.order is None else x.index_select(-1, self.order)

    def rows(self, span: slice) -> "PackedWeight":
        """A view. The span must not start inside a block of scales or a word of zero points."""
        scales = self.scales
        if scales is not None:
            block = 1 if len(scales) == len(self.codes) else FORMATS[self.format].block_size
            scales = scales[span.start // block : -(-span.stop // block)]
        zeros = None if self.zeros is None else self.zeros[nibbles.words_of(span)]
        return PackedWeight(self.format, self.codes[span], scales, zeros, self.order, self.exceeds_fp16)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Each value is computed in fp32 and then rounded once. The columns come back in their original order."""
        if self.is_dense:
            return self.codes.to(dtype)
        dense = torch.empty(len(self.codes), self.k, dtype=dtype, device=self.codes.device)
        for slab in nibbles.slabs(len(dense), self.k, multiple=ROW_MULTIPLE):
            dense[slab] = FORMATS[self.format].decode(self.rows(slab))
        return dense if self.order is None else dense[:, self.order.argsort()]


def dense(matrix: Tensor) -> PackedWeight:
    return PackedWeight(DENSE_ID, matrix)


@dataclass(eq=False)
class Format:
    """What Python knows of a quantized format. Its id and its limits come from its entry in `gemm/formats/list.h`.

    Attributes:
        name: That of its entry.
        label: What messages call it.
        decode: Gives the fp32 values of a few rows.
        random: Makes a weight whose values are about one, from m, k, the group size, the tokens' dtype and a device.
        module: Makes its QuantizedWeight, which validates the tensors.
        choices: The names that `--weights` takes, each with its group size.
        category: Under which `vllm-rocm check` reports it.
    """

    name: str
    label: str
    decode: Callable[[PackedWeight], Tensor]
    random: Callable[[int, int, int, torch.dtype, str], PackedWeight]
    module: Callable[[PackedWeight], Any]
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
