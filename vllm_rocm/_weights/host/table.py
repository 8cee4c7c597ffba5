"""A table that no move of its model takes to a card."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_rocm._pickles import pickled_as
from vllm_rocm._weights.block.gguf_blocks import gguf_type
from vllm_rocm._weights.checks import FLOATS
from vllm_rocm._weights.host.layouts import HostLayout, host_layout
from vllm_rocm._weights.host.mapped_files import MappedFiles
from vllm_rocm._weights.nibbles import slabs

_CPU = torch.device("cpu")


@pickled_as("HostTable")
class HostTable:
    """It holds the tensors of a file as they are, and decodes only the rows that are asked for. It never changes.

    Args:
        tensors: By their names within the embedding, which layouts.py lists.
        width: The values in a row.
        block_type: The name of their type, if they are GGUF's blocks.
        files: Those that the tensors are mapped from, if any.

    Raises:
        ValueError: if a tensor is missing, misshapen or unknown. The values are too many to check.
    """

    device = _CPU

    def __init__(
        self, tensors: Mapping[str, Tensor], width: int, block_type: str | None = None, files: MappedFiles | None = None
    ) -> None:
        self._hold(tensors, width, block_type, files)
        self._layout = host_layout(self._tensors, width, block_type)

    def _hold(
        self, tensors: Mapping[str, Tensor], width: int, block_type: str | None, files: MappedFiles | None
    ) -> None:
        self._tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        self._width = width
        self._files = files
        self.block_type = block_type
        self.nbytes = sum(tensor.nbytes for tensor in self._tensors.values())

    @functools.cached_property
    def _layout(self) -> HostLayout:
        """For an unpickled table, whose tensors `torch.load` may fill only at its end."""
        return host_layout(self._tensors, self._width, self.block_type)

    @property
    def format(self) -> str:
        return self._layout.format

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._layout.rows, self._width))

    @property
    def is_mapped(self) -> bool:
        return self._files is not None

    def tensors(self) -> dict[str, Tensor]:
        """They share its memory. Whoever asks for them is likely to read them from start to end."""
        if self._files is not None:
            self._files.expect(random_reads=False)
        # The reader has their addresses, so no caller may get an object whose storage it could replace.
        return {name: tensor.detach() for name, tensor in self._tensors.items()}

    def gather(self, ids: Tensor, out: Tensor) -> Tensor:
        """Fills `out`, which is `[*ids.shape, width]`, and rounds each value once.

        Raises:
            IndexError: if an id is out of range.
            ValueError: if a tensor is not as described.
        """
        if not (ids.is_cpu and ids.dtype == torch.int64 and ids.is_contiguous()):
            raise ValueError(f"the ids are {ids.dtype} on {ids.device}; expected contiguous int64 on the CPU")
        count = ids.numel()
        if not (out.is_cpu and out.dtype in FLOATS and out.is_contiguous() and out.numel() == count * self._width):
            raise ValueError(f"out is {out.dtype} {list(out.shape)}; expected contiguous rows of floats on the CPU")
        if self._files is not None:
            self._files.expect(random_reads=True)
        if self._layout.gives_bytes:
            self._decode_with_torch(ids.view(-1), out.view(-1, self._width))
        else:
            self._layout.reader.gather(ids.data_ptr(), count, out.data_ptr(), out.dtype, torch.get_num_threads())
        return out

    def _decode_with_torch(self, ids: Tensor, out: Tensor) -> None:
        """For the types that llama.cpp does not choose for rows of 160, most of which can't hold them."""
        blocks = gguf_type(self.block_type)
        row_bytes = self.nbytes // self.shape[0]
        for slab in slabs(*out.shape):
            data = torch.empty(len(ids[slab]), row_bytes, dtype=torch.uint8, device=_CPU)
            self._layout.reader.gather(ids[slab].data_ptr(), len(data), data.data_ptr(), torch.uint8, 1)
            out[slab] = blocks.rows_of(data).decode()

    def __deepcopy__(self, memo: object) -> "HostTable":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle can only read fp8 as bytes."""
        tensors = {name: (t.view(torch.uint8) if t.itemsize == 1 else t, t.dtype) for name, t in self.tensors().items()}
        return {"tensors": tensors, "width": self._width, "block_type": self.block_type}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = {name: tensor.view(dtype) for name, (tensor, dtype) in state["tensors"].items()}
        self._hold(tensors, state["width"], state["block_type"], None)

    def __repr__(self) -> str:
        return f"HostTable(shape={tuple(self.shape)}, format={self.format}, is_mapped={self.is_mapped})"
