"""Layers of integers, in words of 32 bits. Those of 4 bits become an Int4Weight, and the others a BlockWeight."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm._transformers.checkpoint.methods.layouts import Layout, Parts
from vllm_rocm._weights import int4_packing
from vllm_rocm._weights.block import bit_stream
from vllm_rocm._weights.block.rows import as_bytes, from_bytes
from vllm_rocm._weights.block.types import LEAST_BLOCK
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.nibbles import slabs
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.spec import DENSE, WeightSpec

WIDTHS = (2, 3, 4, 8)


def integer_spec(bits: int, group_size: int) -> WeightSpec:
    """A group size of 0 means that the layer stays dense."""
    return WeightSpec(f"int{bits}", group_size) if group_size else DENSE


def width_of(spec: WeightSpec) -> int | None:
    """None unless it is a format of integers."""
    return next((bits for bits in WIDTHS if spec.format == f"int{bits}"), None)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 `[rows, words]` to uint8 `[rows, count]`. A row is one stream of bits, which starts at the lowest."""
    data = as_bytes(words).flatten(1)
    return bit_stream.unpack(F.pad(data, (0, -data.shape[1] % bits)), bits)[:, :count]


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """The reverse of `unpack_bits`."""
    rows, count = values.shape
    words = torch.empty(rows, words_for(count, bits), dtype=torch.int32, device=values.device)
    for slab in slabs(rows, count):
        data = bit_stream.pack(F.pad(values[slab], (0, -count % 32)), bits)
        words[slab] = from_bytes(data, torch.int32)[:, : words.shape[1]]
    return words


def integer_weight(
    bits: int, k: int, read: Callable[[slice], Tensor], scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None
) -> QuantizedWeight:
    """`read` gives a slab of the unsigned `[m, k]` codes. Scales and zero points are `[m, groups]`."""
    if bits == 4:
        return Int4Weight(*int4_packing.assemble(k, read, scales, zeros, g_idx))
    m, groups = scales.shape
    if k % groups:
        raise ValueError(f"{groups} groups over k = {k} are ragged")
    order = None if g_idx is None else int4_packing.column_order(g_idx, k, groups)
    order = None if order is None else order.to(scales.device)
    codes = torch.empty(m, k, dtype=torch.uint8, device=scales.device)
    for slab in slabs(m, k):
        codes[slab] = read(slab) if order is None else read(slab)[:, order]
    zeros = None if zeros is None or bool((zeros == 2 ** (bits - 1)).all()) else zeros.contiguous()
    return BlockWeight.from_integers(codes, bits, _held_scales(scales, k // groups), zeros, order)


def _held_scales(scales: Tensor, group_size: int) -> Tensor:
    """The kernels apply a small group's scale with float16's 11 bits, at any magnitude."""
    if scales.dtype != torch.float32 or scales.shape[1] == 1 or group_size >= LEAST_BLOCK:
        return scales
    significands, exponents = scales.frexp()
    rounded = significands.half().float().ldexp(exponents)
    if not torch.equal(rounded, scales):
        message = f"float32 scales of groups under {LEAST_BLOCK} are rounded to float16's precision, by at most 0.05%"
        warnings.warn(f"vllm_rocm: {message}", stacklevel=1)
    return rounded


@dataclass
class IntegerLayout(Layout):
    """Words of integers, in the order of one of the writers.

    Attributes:
        repack: Takes the bit width and k, and then the tensors by name.
        specs: Every format that the settings name. The size of a layer's words shows which width it has.
        scales_transposed: Whether the scales are `[groups, m]`, and the other tensors likewise have m last.
    """

    code_dtype = torch.int32

    repack: Callable[..., QuantizedWeight]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    specs: Collection[WeightSpec] = (WeightSpec("int4"),)
    scales_transposed: bool = False

    @property
    def widths(self) -> list[int]:
        return sorted({bits for spec in self.specs if (bits := width_of(spec))})

    def shape_of(self, blanks: Parts) -> tuple[int, int]:
        scales = next(blanks[part] for part in self.required if "scale" in part)
        m = scales.shape[-1 if self.scales_transposed else 0]
        # GPTQ's zero points are packed along m, which is known.
        shown = (
            bits for bits in self.widths if "qzeros" in blanks and blanks["qzeros"].shape[-1] == words_for(m, bits)
        )
        bits = next(shown, 4 if 4 in self.widths else self.widths[0])
        return m, 32 * blanks[self.required[0]].numel() // (bits * m)

    def stacked(self, part: str, tensors: Sequence[Tensor], m: int, k: int) -> Tensor:
        rows = 32 // math.gcd(32, *self.widths)  # So many zero points fill whole words.
        if m % rows:
            raise ValueError(f"they have {m} rows each, which is unsupported; expected a multiple of {rows}")
        return torch.cat(list(tensors), -1 if self.scales_transposed else 0)

    def check(self, name: str, m: int, k: int, blanks: Parts) -> None:
        words = blanks[self.required[0]]
        bits = 8 * words.nbytes / max(m * k, 1)
        if bits in range(2, 9) and bits not in self.widths and (m in words.shape or k in words.shape):
            named = " or ".join(map(str, self.widths))
            raise ValueError(f"{name} has another bit width than {named}: its tensors hold {bits:.0f} bits a weight")

    def convert(self, m: int, k: int, /, **tensors: Tensor) -> QuantizedWeight:
        size = tensors[self.required[0]].numel()
        bits = min(self.widths, key=lambda bits: abs(size - m * words_for(k, bits)))
        weight = self.repack(bits, k, **self._in_equal_groups(k, tensors))
        if weight.shape != (m, k):
            raise ValueError(
                f"it holds {list(weight.shape)} values of {bits} bits, and config.json gives it {[m, k]}; it has "
                "another bit width, or is of another model"
            )
        return weight

    def _in_equal_groups(self, k: int, tensors: Parts) -> Parts:
        """Where a row's last group is short, this cuts every group into equal ones that share its scale."""
        axis = 0 if self.scales_transposed else -1
        scales = next(tensor for part, tensor in tensors.items() if "scale" in part)
        groups = scales.shape[axis] if scales.dim() == 2 else 1
        group_sizes = {spec.group_size for spec in self.specs}
        sizes = [size for size in sorted(group_sizes) if size > 0 and -(-k // size) == groups]
        if groups == 1 or not sizes or any(k % size == 0 for size in sizes):
            return tensors
        if len(sizes) > 1:
            raise ValueError(
                f"its {groups} groups over k = {k} may be of {sizes[0]} or {sizes[1]}, which is unsupported"
            )
        (size,) = sizes
        smaller = math.gcd(k, size)
        equal = dict(tensors)
        for part, tensor in tensors.items():
            columns = torch.arange(k, device=tensor.device)
            if part.endswith("g_idx") and tensor.shape == (k,) and tensor.min() >= 0:
                ordered, order = tensor.sort(stable=True)
                if not torch.equal(ordered.long(), columns // size):
                    raise ValueError(f"{part} does not give each group but the last {size} columns")
                equal[part] = order.argsort() // smaller
            elif ("scale" in part or "zero" in part) and tensor.dim() == 2 and tensor.shape[axis] == groups:
                equal[part] = tensor.index_select(axis, columns[::smaller] // size)
        return equal
