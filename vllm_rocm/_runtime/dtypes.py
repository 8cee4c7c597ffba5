"""Groups of dtypes, and their names in messages."""

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FP8S = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def random(*shape: int, dtype: torch.dtype, device: str = "cpu") -> Tensor:
    """Normal values, in any float dtype. On the meta device it costs nothing, whatever the size."""
    if device == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.randn(shape, dtype=dtype if dtype.itemsize > 1 else None, device=device).to(dtype)
