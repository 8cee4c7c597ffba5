"""Checks on the tensors that a quantized weight is made from."""

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._runtime.dtypes import HALVES, dtype_name

INT32S = (torch.int32,)
FLOATS = (*HALVES, torch.float32)


def require(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...]) -> Tensor:
    """A None in `shape` stands for any positive size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{name} has dtype {dtype_name(tensor.dtype)}; expected {' or '.join(map(dtype_name, dtypes))}"
        )
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or any(got < 1 if wanted is None else got != wanted for got, wanted in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{wanted}]")
    return tensor.detach()


def require_finite_matrix(weight: object) -> tuple[Tensor, float]:
    """Returns a matrix that is to be quantized, and its largest magnitude."""
    matrix = require("weight", weight, (*FLOATS, torch.float64), (None, None))
    largest = largest_magnitude(matrix)
    if not largest <= torch.finfo(torch.bfloat16).max:
        raise ValueError("weight holds NaN or infinity")
    return matrix, largest


def largest_magnitude(tensor: Tensor) -> float:
    """It is NaN if any value is, and takes no copy of the tensor."""
    return float(torch.stack(tensor.aminmax()).abs().max())


def require_one_device(owner: str, *tensors: Tensor | None) -> None:
    if len(devices := {str(tensor.device) for tensor in tensors if tensor is not None}) > 1:
        raise ValueError(f"the tensors of {owner} are on different devices: {', '.join(sorted(devices))}")


def require_column_order(order: Tensor, k: int) -> None:
    if not order.is_meta and not torch.equal(order.sort().values, torch.arange(k, device="cpu").to(order)):
        raise ValueError(f"order is not a permutation of the {k} columns")


def require_groups(k: int, groups: int) -> None:
    if k % groups or not _plan.is_group_size(k // groups, k):
        raise ValueError(
            f"{groups} groups over k = {k} are ragged, or of a size that has no kernel; the group size must be k, or a "
            "power of two from 8 up that divides k. Weights of another bit width than 4 look like this too"
        )
