"""Writes a model's host tables into files of their own, so that no more than one file's rows are held at once."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from vllm_rocm._transformers.layers.host_tables import dense_shards, host_tables
from vllm_rocm._weights.host.rounding import rounded_shards
from vllm_rocm._weights.host.table import HostTable
from vllm_rocm._weights.spec import WeightSpec

# vLLM learns a table's format from this key of the text model's config.
FORMAT_KEY = "ple_embedding_dtype"
FORMAT_NAMES = {"fp8": "float8_e4m3fn", "nvfp4": "nvfp4"}

_FILE_BYTES = 2 * 10**9


class SavedTable(NamedTuple):
    prefix: str  # Of its tensors' names.
    format: str
    shards: Iterable[dict[str, Tensor]]


def take_tables(model: Any, state: dict[str, Tensor], to_round: Mapping[str, WeightSpec]) -> list[SavedTable]:
    """Takes their entries out of `state`. A table of `to_round` is rounded only as its shards are asked for.

    Raises:
        ValueError: if no checkpoint holds a table's type.
    """
    tables = []
    for name, module in host_tables(model).items():
        if isinstance(module.weight, Tensor) and name not in to_round:
            continue  # transformers saves a parameter.
        if block_type := getattr(module.weight, "block_type", None):
            raise ValueError(f"can't save {name}: compressed-tensors does not hold {block_type}. Use torch.save")
        prefix = f"{name}."
        tensors = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        if spec := to_round.get(name):
            tables.append(SavedTable(prefix, spec.format, _rounded(name, dense_shards(model, module), spec)))
        elif tensors:
            format = HostTable(tensors, module.embedding_dim).format
            tables.append(SavedTable(prefix, format, ({key: tensor} for key, tensor in tensors.items())))
    return tables


def _rounded(name: str, shards: list[Tensor], spec: WeightSpec) -> Iterator[dict[str, Tensor]]:
    try:
        yield from rounded_shards(shards, spec)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def add_table_files(folder: Path, tables: list[SavedTable], variant: str | None) -> None:
    """All the folder's files are numbered anew, since a reader would take one without a number for the only one."""
    files = sorted(folder.glob("*.safetensors"))
    for tensors in _batches(tables):
        files.append(folder / f"table-{len(files)}.safetensors")
        save_file(tensors, files[-1], {"format": "pt"})
        tensors.clear()
    stem = f"model.{variant}" if variant else "model"
    for number, file in enumerate(files, 1):
        file.rename(folder / f"{stem}-{number:05}-of-{len(files):05}.safetensors")


def _batches(tables: list[SavedTable]) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    for table in tables:
        for shard in table.shards:
            batch |= {table.prefix + name: tensor for name, tensor in shard.items()}
            if sum(tensor.nbytes for tensor in batch.values()) >= _FILE_BYTES:
                yield batch
                batch = {}
    if batch:
        yield batch
