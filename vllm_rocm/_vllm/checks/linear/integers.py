"""Linear layers with integer weights that are not `int4`'s, in the formats that reach the model's kernel."""

from collections.abc import Iterator

import torch

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.linear.dense import products


def results(dtype: torch.dtype, device: torch.device, *kinds: str) -> Iterator[Result]:
    return products(dtype, device, kinds)
