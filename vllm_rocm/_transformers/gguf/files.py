"""A model's GGUF file, with all its parts. Opening it checks everything but the tensors' values."""

import itertools
import os
from pathlib import Path

import torch

from vllm_rocm._transformers.gguf.header import FP8_TYPE, MAX_ENTRIES, FileTensor, Header, read_header
from vllm_rocm._transformers.gguf.keys import Keys
from vllm_rocm._transformers.gguf.locations import Name, locate, part_names
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
MAX_PARTS = 512


class GgufFile:
    """Raises FileNotFoundError if `name` leads to no file, and ValueError if that is damaged or unsupported."""

    def __init__(self, name: Name, gguf_file: str | None = None) -> None:
        self.name = os.fspath(name)
        self.gguf_file = gguf_file
        self.path = path = locate(name, gguf_file)
        first = read_header(path)
        self.keys = first.keys
        self.architecture = _architecture(Keys(first.keys))
        self._headers = [first, *_later_parts(path, Keys(first.keys, "split."))]

    def tensors(self, host_table: str = "") -> dict[str, FileTensor]:
        """A tokenizer needs none of these, so only this refuses them. A host table may also be fp8."""
        tensors: dict[str, FileTensor] = {}
        for header in self._headers:
            for tensor in header.tensors:
                if (tensor.name, tensor.type) != (f"{host_table}.weight", FP8_TYPE):
                    _require_known_type(tensor)
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise ValueError(f"it has the tensor {tensor.name} twice")
            _require_room(header)
        if (count := Keys(self.keys).size("split.tensors.count", len(tensors), least=0)) != len(tensors):
            raise ValueError(f"its parts hold {len(tensors)} tensors, and its key split.tensors.count is {count}")
        return tensors


def _architecture(keys: Keys) -> str:
    if keys.size("split.no", 0, least=0):
        raise ValueError(f"it is part {keys.size('split.no') + 1} of a split file; name the first")
    kind = keys.text("general.type", "model")
    if kind == "mmproj" or keys.text("general.architecture", None) == "clip":
        raise ValueError("it is an mmproj file, for images or sound, which is unsupported; name the model's own file")
    if kind != "model":
        raise ValueError(f"its general.type is {kind!r}; expected a model")
    return keys.text("general.architecture")


def _later_parts(first: Path, split: Keys) -> list[Header]:
    count = split.size("count", 1, least=0, most=MAX_PARTS)
    headers: list[Header] = []
    for number, name in enumerate(part_names(first.name, count)[1:] if count > 1 else (), 1):
        if not first.with_name(name).exists():
            raise ValueError(f"its part {name} is missing")
        try:
            header = read_header(first.with_name(name))
            for key, value in (("split.no", number), ("split.count", count)):
                Keys(header.keys).size(key, least=value, most=value)
        except ValueError as error:
            raise ValueError(f"in its part {name}: {error}") from None
        headers.append(header._replace(keys={}))
        if sum(len(each.tensors) for each in headers) > MAX_ENTRIES:
            raise ValueError(f"its parts have more tensors than the limit of {MAX_ENTRIES}")
    return headers


def _require_known_type(tensor: FileTensor) -> None:
    if tensor.type not in FLOAT_TYPES and tensor.type not in GGUF_TYPES:
        raise ValueError(f"{tensor.name} has the type {tensor.type}, which is unsupported")
    block, _ = tensor.block
    if tensor.row_width % block:
        raise ValueError(f"{tensor.name} is {list(tensor.shape)}; expected rows of {tensor.type}'s blocks of {block}")


def _require_room(header: Header) -> None:
    """Tensors that shared their bytes would let a small file ask for any amount of memory."""
    tensors = sorted(header.tensors, key=lambda tensor: tensor.start)
    for tensor in tensors:
        if (end := tensor.start + tensor.nbytes) > header.size:
            place = f"{tensor.name} ends at byte {end}, and {tensor.path.name} has {header.size}"
            raise ValueError(f"{place}, so it is cut short or damaged")
    for one, following in itertools.pairwise(tensors):
        if one.start + one.nbytes > following.start:
            raise ValueError(f"{one.name} overlaps {following.name}, so it is damaged")
