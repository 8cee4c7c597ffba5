"""Groups of dtypes, and their names in messages."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FP8S = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
