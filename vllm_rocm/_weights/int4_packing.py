"""Packs floats, and each checkpoint layout, into the tensors of an Int4Weight. Checkpoints convert without loss."""

import operator
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._weights import int4_rounding
from vllm_rocm._weights.checks import FLOATS, INT32S, require, require_finite_matrix, require_groups
from vllm_rocm._weights.nibbles import EVEN_FIRST, IN_ORDER, pack, pack_zeros, slabs, unpack, words_of

# An Int4Weight's codes, scales, zero points and order of columns.
Fields = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def from_float(weight: Tensor, group_size: int, symmetric: bool, least_error: bool) -> Fields:
    weight, largest = require_finite_matrix(weight)
    k = weight.shape[1]
    group = k if group_size == -1 else operator.index(group_size)
    if not _plan.is_group_size(group, k):
        raise ValueError(
            f"a group size of {group} over k = {k} is ragged, or has no kernel; k must be a multiple of 8, and the "
            "group size k, or a power of two from 8 up that divides k"
        )
    # The kernels read 16-bit scales. fp16's are finer, where its range will do.
    dtype = weight.dtype if weight.dtype in HALVES else torch.float16 if 2**-8 <= largest <= 2**15 else torch.bfloat16

    packed = []
    scales = []
    zeros = []
    for slab in _working_slabs(weight, k):
        groups = weight[slab].float().unflatten(1, (-1, group))
        grid = (int4_rounding.least_error_grid if least_error else int4_rounding.full_grid)(groups, dtype, symmetric)
        packed.append(pack(grid.codes(groups).flatten(1), EVEN_FIRST))
        scales.append(grid.scale[..., 0])
        zeros.append(grid.zero[..., 0].to(torch.uint8))
    return (torch.cat(packed), torch.cat(scales), None if symmetric else pack_zeros(torch.cat(zeros)), None)


def from_gptq(qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, v2: bool) -> Fields:
    qweight = require("qweight", qweight, INT32S, (None, None))
    k = 8 * len(qweight)
    m = qweight.shape[1]
    scales = require("scales", scales, FLOATS, (None, m))
    zeros = unpack(require("qzeros", qzeros, INT32S, (len(scales), -(-m // 8))), IN_ORDER)[:, :m]
    zeros = zeros if v2 else (zeros + 1) % 16
    return assemble(k, lambda slab: unpack(qweight[:, slab].T, IN_ORDER), scales.T, zeros.T, g_idx)


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Fields:
    qweight = require("qweight", qweight, INT32S, (None, None))
    k, words = qweight.shape
    scales = require("scales", scales, FLOATS, (None, 8 * words))
    zeros = unpack(require("qzeros", qzeros, INT32S, (len(scales), words)), EVEN_FIRST)
    return assemble(k, lambda slab: unpack(qweight[:, words_of(slab)], EVEN_FIRST).T, scales.T, zeros.T, None)


def from_compressed_tensors(packed: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None) -> Fields:
    packed = require("weight_packed", packed, INT32S, (None, None))
    m = len(packed)
    k = 8 * packed.shape[1]
    scales = require("weight_scale", scales, FLOATS, (m, None))
    if zeros is not None:
        zeros = unpack(require("weight_zero_point", zeros, INT32S, (-(-m // 8), scales.shape[1])).T, IN_ORDER).T[:m]
    if isinstance(g_idx, Tensor) and g_idx.shape == (k,) and bool((g_idx == -1).all()):  # That format's "not set".
        g_idx = None
    return assemble(k, lambda slab: unpack(packed[slab], IN_ORDER), scales, zeros, g_idx)


def to_compressed_tensors(packed: Tensor, scales: Tensor, zeros: Tensor | None) -> dict[str, Tensor]:
    """By that format's names. It overwrites `packed`, and its zero points are packed as ours are."""
    m = len(packed)
    k = 8 * packed.shape[1]
    for slab in _working_slabs(packed, k):
        packed[slab] = pack(unpack(packed[slab], EVEN_FIRST), IN_ORDER)
    small = {"weight_scale": scales, "weight_zero_point": zeros, "weight_shape": torch.tensor([m, k], device="cpu")}
    return {"weight_packed": packed, **{name: tensor for name, tensor in small.items() if tensor is not None}}


def _working_slabs(rows: Tensor, k: int) -> Iterator[slice]:
    """Small slabs stay in a CPU's cache over many passes. A GPU needs large ones to hide its launches."""
    return slabs(len(rows), k, 1 << 19) if rows.is_cpu else slabs(len(rows), k)


def assemble(
    k: int, read: Callable[[slice], Tensor], scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None
) -> Fields:
    """`read` gives a slab of the [m, k] nibbles. Scales and zeros are [m, groups]."""
    m, groups = scales.shape
    require_groups(k, groups)
    order = None if g_idx is None else column_order(g_idx, k, groups)
    order = None if order is None else order.to(scales.device)
    packed = [pack(read(slab) if order is None else read(slab)[:, order], EVEN_FIRST) for slab in slabs(m, k)]
    zeros = None if zeros is None or bool((zeros == 8).all()) else pack_zeros(zeros)
    return (torch.cat(packed), narrowest(scales), zeros, order)


def column_order(g_idx: Tensor, k: int, groups: int) -> Tensor | None:
    """The order that makes each group's columns adjacent, or None when they are already."""
    g_idx = require("g_idx", g_idx, (torch.int32, torch.int64, torch.int16), (k,)).long()
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise ValueError(f"g_idx holds {int(g_idx.min())} to {int(g_idx.max())}; expected groups 0 to {groups - 1}")
    counts = torch.bincount(g_idx, minlength=groups)
    if (counts != k // groups).any():
        group = int((counts != k // groups).nonzero()[0])
        raise ValueError(f"g_idx gives group {group} {int(counts[group])} columns; every group must have {k // groups}")
    return None if (g_idx.diff() >= 0).all() else g_idx.argsort(stable=True).int()


def narrowest(scales: Tensor) -> Tensor:
    """A copy, in a 16-bit type if one holds every value."""
    dtypes = HALVES if scales.dtype == torch.float32 else ()
    dtype = next((dtype for dtype in dtypes if torch.equal(scales.to(dtype).float(), scales)), scales.dtype)
    return scales.to(dtype, copy=True, memory_format=torch.contiguous_format)
