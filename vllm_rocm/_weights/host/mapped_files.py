"""Makes tensors of the bytes of files, which the system reads only when they are used."""

import math
import mmap
import os
from pathlib import Path

import torch
from torch import Tensor

# Without it, Linux refuses a private mapping that is larger than its memory. Python has the name from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class MappedFiles:
    """A write to one of its tensors leaves the file as it is."""

    def __init__(self) -> None:
        self._maps: dict[Path, mmap.mmap] = {}
        self._is_random = False

    def tensor(self, path: Path, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Raises ValueError if the file can't be mapped, or ends too soon."""
        if path not in self._maps:
            self._maps[path] = _mapped(path)
        size = math.prod(shape) * dtype.itemsize
        return torch.frombuffer(self._maps[path], dtype=torch.uint8, count=size, offset=start).view(dtype).view(shape)

    def expect(self, *, random_reads: bool) -> None:
        """Reading ahead would fetch a thousand times a row's bytes. Without it, reading a whole table takes hours."""
        if random_reads != self._is_random:
            self._is_random = random_reads
            for each in self._maps.values():
                each.madvise(mmap.MADV_RANDOM if random_reads else mmap.MADV_NORMAL)


def _mapped(path: Path) -> mmap.mmap:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE, mmap.PROT_READ | mmap.PROT_WRITE)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ValueError(f"{path.name} can't be mapped into memory: {error}") from None
