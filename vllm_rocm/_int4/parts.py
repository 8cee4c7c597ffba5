"""The tensors that make up an int4 weight, and what they must satisfy. docs/int4.md describes the format."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._eligibility import HALVES, dtype_name
from vllm_rocm._int4 import nibbles

INT32S = (torch.int32,)
FLOATS = (*HALVES, torch.float32)


class Parts(NamedTuple):
    packed: Tensor  # int32 [m, k / 8]
    scales: Tensor  # [m, groups]
    zeros: Tensor | None  # int32 [m / 8, groups]; None means 8
    order: Tensor | None  # int32 [k]: the original column of each packed column

    @property
    def k(self) -> int:
        return 8 * self.packed.shape[1]

    @property
    def group_size(self) -> int:
        return self.k // self.scales.shape[1]

    def rows(self, slab: slice) -> "Parts":
        zeros = None if self.zeros is None else self.zeros[nibbles.words_of(slab)]
        return Parts(self.packed[slab], self.scales[slab], zeros, self.order)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Each value is exact in fp32 and then rounded once."""
        m = len(self.packed)
        dense = torch.empty(m, self.k, dtype=dtype, device=self.packed.device)
        for slab in nibbles.slabs(m, self.k):
            packed, scales, zeros, _ = self.rows(slab)
            steps = nibbles.unpack(packed, nibbles.EVEN_FIRST).unflatten(1, (-1, self.group_size)).float()
            steps = steps - (8 if zeros is None else nibbles.unpack_zeros(zeros, len(packed))[..., None])
            dense[slab] = (steps * scales[..., None]).flatten(1)
        return dense if self.order is None else dense[:, self.order.argsort()]


def require(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...]) -> Tensor:
    """A None in `shape` stands for any positive size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it takes a tensor")
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{name} has dtype {dtype_name(tensor.dtype)}; it takes {' or '.join(map(dtype_name, dtypes))}"
        )
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or any(got < 1 if wanted is None else got != wanted for got, wanted in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it takes [{wanted}]")
    return tensor.detach()


def require_groups(k: int, groups: int) -> None:
    if k % groups or not _plan.is_int4_group(k // groups, k):
        raise ValueError(
            f"{groups} groups over k = {k} are ragged, or of a size that has no kernel; the group size must be k, or a "
            "power of two from 8 up that divides k. Weights of another bit width than 4 look like this too"
        )


def validated(parts: Parts) -> Parts:
    packed = require("packed", parts.packed, INT32S, (None, None))
    m, k = len(packed), parts.k
    scales = require("scales", parts.scales, FLOATS, (m, None))
    require_groups(k, scales.shape[1])
    zeros = None if parts.zeros is None else require("zeros", parts.zeros, INT32S, (-(-m // 8), scales.shape[1]))
    order = None if parts.order is None else require("order", parts.order, INT32S, (k,))
    tensors = packed, scales, zeros, order
    if len(devices := {str(t.device) for t in tensors if t is not None}) > 1:
        raise ValueError(f"the tensors of an int4 weight are on different devices: {', '.join(sorted(devices))}")
    if not packed.is_meta:
        if not scales.isfinite().all():
            raise ValueError("scales holds NaN or infinity")
        if order is not None and not torch.equal(order.sort().values, torch.arange(k).to(order)):
            raise ValueError(f"order is not a permutation of the {k} columns")
    zeros, order = (None if t is None else t.contiguous() for t in (zeros, order))
    return Parts(packed.contiguous(), scales.contiguous(), zeros, order)
