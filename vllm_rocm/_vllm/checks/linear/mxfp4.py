"""A linear layer with MXFP4 weights."""

from collections.abc import Iterator

import torch

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.linear.dense import products


def results(dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    return products(dtype, device, ["mxfp4"])
