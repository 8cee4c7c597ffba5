"""The tensors that a table has in a file. They are checked here, because the look-up reads them by their addresses.

A table is one `weight`, or is cut into `shard_0.weight`, `shard_1.weight` and so on. Each shard has these tensors:

- Floats: `weight`.
- fp8: `weight`. The whole table has one `weight_scale`.
- NVFP4: `weight` and `weight_scale`. The whole table has one `weight_scale_2`.
- int4: `weight_packed`, `weight_scale`, and perhaps `weight_zero_point` and `weight_shape`.
- One of GGUF's types: `weight`, which has each row's bytes.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._weights.block import nvfp4
from vllm_rocm._weights.block.gguf_blocks import gguf_type
from vllm_rocm._weights.block.types import CHUNK
from vllm_rocm._weights.checks import FLOATS, INT32S, require
from vllm_rocm._weights.fp8 import CODE_DTYPE

_BYTES = (torch.uint8,)


class HostLayout(NamedTuple):
    format: str  # "dense", "fp8", "nvfp4", "int4" or one of GGUF's types.
    rows: int
    reader: _plan.HostRows
    gives_bytes: bool  # Whether the reader leaves the decoding to its caller.


class _Shard(NamedTuple):
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None


def shard_prefix(index: int) -> str:
    return f"shard_{index}."


def host_layout(tensors: Mapping[str, Tensor], width: int, block_type: str | None) -> HostLayout:
    """The tensors are contiguous and on the CPU, and must outlive the result.

    Raises:
        ValueError: if one is missing, misshapen or unknown.
    """
    left = dict(tensors)
    prefixes = list(_prefixes(tensors)) or [""]
    format = block_type or _format_of(tensors, prefixes[0])
    if format in ("int4", "nvfp4") and width % CHUNK:
        raise ValueError(f"its rows have {width} values, which is unsupported for {format}; expected a multiple of 32")
    first, *_ = shards = [_take_shard(left, prefix, format, width) for prefix in prefixes]
    if any(_kind_of(shard) != _kind_of(first) for shard in shards):
        raise ValueError("its shards differ in dtype or in group size")
    factor = _take_factor(left, format)
    if left:
        raise ValueError(f"{min(left)} is unsupported in a table of {format} values, and may change the result")
    kind = _plan.HostFormat.__members__.get("FLOATS" if format == "dense" else format.upper(), _plan.HostFormat.BYTES)
    dtype = (first.codes if first.scales is None else first.scales).dtype
    groups = 0 if first.scales is None else first.scales.shape[1]
    reader = _plan.HostRows(kind, dtype, width, first.codes[0].nbytes, groups, factor)
    for shard in shards:
        codes, scales, zeros = (0 if tensor is None else tensor.data_ptr() for tensor in shard)
        reader.add_shard(len(shard.codes), codes, scales, zeros)
    return HostLayout(format, sum(len(shard.codes) for shard in shards), reader, kind == _plan.HostFormat.BYTES)


def _prefixes(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    present = {f"{name.partition('.')[0]}." for name in tensors}
    prefixes = list(itertools.takewhile(present.__contains__, map(shard_prefix, itertools.count())))
    if any(prefix.startswith("shard_") for prefix in present.difference(prefixes)):
        raise ValueError(f"the tensor {shard_prefix(len(prefixes))}weight is missing")
    yield from prefixes


def _format_of(tensors: Mapping[str, Tensor], prefix: str) -> str:
    if f"{prefix}weight_packed" in tensors:
        return "int4"
    dtype = tensors[f"{prefix}weight"].dtype if f"{prefix}weight" in tensors else None
    return "fp8" if dtype == CODE_DTYPE else "nvfp4" if dtype == torch.uint8 else "dense"


def _kind_of(shard: _Shard) -> list[object]:
    return [None if tensor is None else (tensor.dtype, tensor.shape[1]) for tensor in shard[:2]]


def _take(left: dict[str, Tensor], name: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Tensor:
    if name not in left:
        raise ValueError(f"the tensor {name} is missing")
    return require(name, left.pop(name), dtypes, shape)


def _take_shard(left: dict[str, Tensor], prefix: str, format: str, width: int) -> _Shard:
    weight = f"{prefix}weight"
    if format in ("dense", "fp8"):
        return _Shard(_take(left, weight, FLOATS if format == "dense" else (CODE_DTYPE,), None, width))
    if format == "nvfp4":
        codes = _take(left, weight, _BYTES, None, width // 2)
        return _Shard(codes, _take(left, f"{weight}_scale", (CODE_DTYPE,), len(codes), width // nvfp4.GROUP))
    if format == "int4":
        return _take_int4(left, weight, width)
    blocks = gguf_type(format)
    if width % blocks.block_columns:
        raise ValueError(f"its rows have {width} values; expected {format}'s blocks of {blocks.block_columns}")
    return _Shard(_take(left, weight, _BYTES, None, width // blocks.block_columns * blocks.block_bytes))


def _take_int4(left: dict[str, Tensor], weight: str, width: int) -> _Shard:
    codes = _take(left, f"{weight}_packed", INT32S, None, width // 8)
    scales = _take(left, f"{weight}_scale", FLOATS, len(codes), None)
    groups = scales.shape[1]
    if width % (CHUNK * groups):
        raise ValueError(f"{weight}_scale has {groups} groups over {width} values; expected multiples of 32 in each")
    left.pop(f"{weight}_shape", None)
    if f"{weight}_zero_point" not in left:
        return _Shard(codes, scales)
    return _Shard(codes, scales, _take(left, f"{weight}_zero_point", INT32S, -(-len(codes) // 8), groups))


def _take_factor(left: dict[str, Tensor], format: str) -> float:
    name = {"fp8": "weight_scale", "nvfp4": "weight_scale_2"}.get(format)
    if name is None:
        return 1.0
    if name in left:
        left[name] = left[name].flatten()
    factor = float(_take(left, name, FLOATS, 1))
    if not math.isfinite(factor):
        raise ValueError(f"{name} is NaN or infinite")
    return factor
