"""Linear layers with NVFP4 weights, from each writer, with and without scales for their activations."""

from collections.abc import Iterator

import torch

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.linear.dense import products


def results(dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    return products(dtype, device, ["nvfp4", "nvfp4_activations", "modelopt_nvfp4"])
