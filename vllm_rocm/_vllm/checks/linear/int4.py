"""Linear layers with 4-bit integer weights, in each format that reaches our kernel."""

from collections.abc import Iterator

import torch

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.linear.dense import products


def results(dtype: torch.dtype, device: torch.device, has_zeros: bool) -> Iterator[Result]:
    return products(dtype, device, ["int4_with_zeros", "awq", "awq_small_groups"] if has_zeros else ["int4", "gptq"])
