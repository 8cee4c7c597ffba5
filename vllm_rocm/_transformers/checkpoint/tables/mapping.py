"""Makes a table of a checkpoint's tensors, without reading them."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from vllm_rocm._transformers.checkpoint.matching import KeyMapping
from vllm_rocm._transformers.checkpoint.stored import Stored, StoredTensor
from vllm_rocm._transformers.layers.host_tables import host_tables, install_host_table
from vllm_rocm._weights.host.mapped_files import MappedFiles
from vllm_rocm._weights.host.table import HostTable

_LENGTH_BYTES = 8  # A safetensors file starts with the length of its header.


def mapped_embeddings(skeleton: Any, stored: Stored) -> dict[str, Any]:
    """The skeleton's host embeddings by name, each with its table. It takes their tensors out of `stored`.

    Raises:
        ValueError: if a table's tensors are missing, misshapen or unsupported.
    """
    embeddings = host_tables(skeleton)
    names = KeyMapping(skeleton) if embeddings else None
    starts = functools.cache(_starts)
    for name, embedding in embeddings.items():
        assert names is not None
        parts = _take_parts(names, stored, name)
        files = MappedFiles()
        try:
            tensors = {part: _tensor(each, files, starts) for part, each in parts.items()}
            is_mapped = any(each.path for each in parts.values())
            install_host_table(
                embedding, HostTable(tensors, embedding.embedding_dim, None, files if is_mapped else None)
            )
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return embeddings


def _take_parts(names: KeyMapping, stored: Stored, name: str) -> Stored:
    step = f".{name.rpartition('.')[2]}."
    stems = {key.rpartition(step)[0] + step for key in stored if step in key}
    stem = min((stem for stem in stems if names.targets_of(f"{stem}weight")[0] == [f"{name}.weight"]), default=None)
    return {key.removeprefix(stem): stored.pop(key) for key in list(stored) if stem and key.startswith(stem)}


def _tensor(stored: StoredTensor, files: MappedFiles, starts: Callable[[Path], dict[str, int]]) -> Tensor:
    if stored.path is None or 0 in stored.shape:
        return stored.read()
    return files.tensor(stored.path, starts(stored.path)[stored.name], stored.shape, stored.dtype)


def _starts(path: Path) -> dict[str, int]:
    """safetensors has checked this header, but does not say where a tensor lies."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {name: _LENGTH_BYTES + length + entry["data_offsets"][0] for name, entry in header.items()}
