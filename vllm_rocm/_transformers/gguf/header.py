"""The header of one GGUF file: its keys, and where its tensors lie.

`gguf.GGUFReader` believes every count that a file gives, and stops at a type that is newer than it. It also makes
several arrays for each token of a vocabulary, which for a large one takes 40 times as long as this does.
"""

import io
import math
import os
import stat
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

MAX_HEADER_BYTES = 1 << 27
MAX_ENTRIES = 1 << 16  # Of keys, and of tensors.
MAX_STRINGS = 1 << 21
FP8_TYPE = "F8_E4M3"

_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
_SCALARS = {kind: np.dtype(scalar).newbyteorder("<") for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()}
_TYPE_NAMES = {42: "Q2_0", 43: FP8_TYPE} | {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


class FileTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # In torch's order.
    type: str
    path: Path
    start: int

    @property
    def row_width(self) -> int:
        """A vector counts as rows of one value."""
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.row_width

    @property
    def block(self) -> tuple[int, int]:
        """Its values and its bytes."""
        return (1, 1) if self.type == FP8_TYPE else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]

    @property
    def row_bytes(self) -> int:
        values, size = self.block
        return self.row_width // values * size

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


class Header(NamedTuple):
    keys: dict[str, Any]  # An array of numbers is numpy's, and one of strings is a list.
    tensors: list[FileTensor]
    size: int  # Of the whole file.


def open_regular(path: Path) -> io.FileIO:
    # Without O_NONBLOCK, opening a FIFO waits for a writer.
    try:
        stream = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
    except OSError as error:
        raise ValueError(f"it can't be read: {error}") from None
    if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
        stream.close()
        raise ValueError("it is not a regular file")
    return stream


def read_header(path: Path) -> Header:
    """Raises ValueError if it is damaged. It does not check that the tensors are within the file."""
    with io.BufferedReader(open_regular(path), 1 << 16) as stream:
        parser = _Parser(stream)
        tensor_count, key_count = parser.counts()
        keys: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := parser.string()) in keys:
                raise ValueError(f"it has the key {key!r} twice")
            keys[key] = parser.value(key)
        tensors = [parser.tensor(path) for _ in range(tensor_count)]
    alignment = keys.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise ValueError(f"its alignment is {alignment!r}; expected a power of two")
    if misplaced := next((tensor for tensor in tensors if tensor.start % alignment), None):
        raise ValueError(f"{misplaced.name} starts at {misplaced.start}, which is no multiple of {alignment}")
    data_start = parser.position + -parser.position % alignment
    return Header(keys, [tensor._replace(start=data_start + tensor.start) for tensor in tensors], parser.size)


class _Parser:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._strings = 0
        self.size = os.fstat(stream.fileno()).st_size
        self.position = 0

    def counts(self) -> tuple[int, int]:
        """Of the tensors and of the keys."""
        start = self._take(min(self.size, 4))
        if start == b"vers":
            raise ValueError("it is a Git LFS pointer, and not the file itself; run `git lfs pull`")
        if start != struct.pack("<I", gguf.GGUF_MAGIC):
            raise ValueError("it does not start with GGUF, so it is damaged or of another format")
        version, *counts = self._unpack("<IQQ")
        if version and not version & 0xFFFF:
            raise ValueError("it is big-endian, which is unsupported; gguf-convert-endian converts it")
        if version not in _VERSIONS:
            raise ValueError(f"its GGUF version is {version}; expected 2 or 3")
        for count, what in zip(counts, ("tensors", "keys"), strict=True):
            if count > MAX_ENTRIES:
                raise ValueError(f"it claims {count} {what}, which is over the limit of {MAX_ENTRIES}")
        return counts[0], counts[1]

    def string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def value(self, key: str) -> Any:
        (kind,) = self._unpack("<I")
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(key, kind, 1).item()
        kind, count = self._unpack("<IQ")
        if kind != GGUFValueType.STRING:
            return self._numbers(key, kind, count)
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise ValueError(f"{key} claims {count} strings, which brings them over the limit of {MAX_STRINGS}")
        return [self.string() for _ in range(count)]

    def tensor(self, path: Path) -> FileTensor:
        name = self.string()
        (dimensions,) = self._unpack("<I")
        if not 0 < dimensions <= _MAX_DIMENSIONS:
            raise ValueError(f"{name} has {dimensions} dimensions; expected 1 to {_MAX_DIMENSIONS}")
        *sizes, kind, start = self._unpack(f"<{dimensions}QIQ")
        if not all(sizes):
            raise ValueError(f"{name} has no elements")
        return FileTensor(name, tuple(reversed(sizes)), _TYPE_NAMES.get(kind, f"number {kind}"), path, start)

    def _numbers(self, key: str, kind: int, count: int) -> Any:
        if kind not in _SCALARS:
            raise ValueError(f"the key {key!r} has values of the unknown type {kind}")
        return np.frombuffer(self._take(count * _SCALARS[kind].itemsize), _SCALARS[kind])

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, count: int) -> bytes:
        self.position += count
        if MAX_HEADER_BYTES < self.position <= self.size:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES} bytes")
        if self.position > self.size or len(content := self._stream.read(count)) < count:
            raise ValueError(f"its header runs past its end, at {self.size} bytes, so it is cut short or damaged")
        return content
