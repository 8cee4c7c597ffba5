"""Linear layers with fp8 weights, in the formats whose scales cover what the model's do."""

from collections.abc import Iterator

import torch

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.linear.dense import products

_WITH_ACTIVATIONS = {"tensor": ["fp8_tensor"], "channel": ["w8a8_channel"], "block": ["fp8_block", "w8a8_block"]}


def results(dtype: torch.dtype, device: torch.device, cover: str, is_weight_only: bool) -> Iterator[Result]:
    return products(dtype, device, [f"w8a16_{cover}"] if is_weight_only else _WITH_ACTIVATIONS[cover])
