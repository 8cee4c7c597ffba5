"""The heads of an int8 cache, in plain torch. `attention/int8_rows.h` describes them."""

import torch
from torch import Tensor

from vllm_rocm import _plan

SCALE_BYTES = 2 * _plan.INT8_SCALES


def _scale_of_each_element(head: int, device: torch.device) -> Tensor:
    return torch.arange(head, device=device) // 8 % _plan.INT8_SCALES


def encoded(heads: Tensor) -> Tensor:
    """From `[..., head size]` floats to int8 `[..., head size + SCALE_BYTES]`."""
    values = heads.float()
    groups = _scale_of_each_element(heads.shape[-1], heads.device)
    magnitudes = values.abs().nan_to_num(torch.inf, torch.inf)
    largest = values.new_zeros(*heads.shape[:-1], _plan.INT8_SCALES)
    largest.scatter_reduce_(-1, groups.expand_as(values), magnitudes, "amax")
    bits = (largest * (1 / 127)).view(torch.int32) + torch.where(largest > 6e4, 0, 0xFFFF)
    scales = (bits >> 16).to(torch.int16).view(torch.bfloat16)
    steps = values / scales.float().clamp(min=2.0**-120)[..., groups]
    codes = steps.nan_to_num(-127).clamp(-127, 127).round().to(torch.int8)
    return torch.cat([codes, scales.view(torch.int8)], -1)


def decoded(rows: Tensor, dtype: torch.dtype) -> Tensor:
    codes = rows[..., :-SCALE_BYTES]
    scales = rows[..., -SCALE_BYTES:].contiguous().view(torch.bfloat16).float()
    return (codes * scales[..., _scale_of_each_element(codes.shape[-1], rows.device)]).to(dtype)
