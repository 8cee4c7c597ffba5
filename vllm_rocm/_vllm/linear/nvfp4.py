"""Linear layers with NVFP4 weights. Their activations stay in 16 bits, whatever the checkpoint would round them to."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import NvFp4LinearKernel
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsW4A4Fp4
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum

from vllm_rocm._transformers.checkpoint.methods.layouts import Nvfp4Layout
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.linear.kernel_lists import ListedKernel
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._vllm.tiles import TilesInLayer
from vllm_rocm._weights.block import nvfp4
from vllm_rocm._weights.block.rows import TwoLevelRows
from vllm_rocm._weights.block.types import CHUNK
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.packed import PackedWeight

# For a checkpoint with 16-bit activations, vLLM searches no list. It names this class, which is for NVIDIA's cards.
_WEIGHT_ONLY_KERNEL = "MarlinNvFp4LinearKernel"


class VllmRocmNvfp4LinearKernel(ListedKernel, NvFp4LinearKernel):
    """Each part of a merged layer keeps its own global scale, where vLLM's kernels give them all the largest."""

    feature = "nvfp4"
    fields = "act_dtype"
    divisors: Tensor | None = None  # compressed-tensors' global scales, as they were loaded.

    @classmethod
    def choose(cls, config: Any) -> type | None:
        """vLLM's own caller of this would warn of the emulation that it is not going to use."""
        return kernels._first_usable_kernel(kernels._POSSIBLE_NVFP4_KERNELS[PlatformEnum.ROCM], config, None)[0]

    def unsupported_shape(self, layer: Any) -> str | None:
        k = 2 * layer.weight.shape[1]
        if layer.weight_scale.shape[1] * nvfp4.GROUP != k:
            return f"a scale covers {k // layer.weight_scale.shape[1]} weights"
        return f"a row of {k} is no multiple of {CHUNK}" if k % CHUNK else None

    def convert(self, layer: Any) -> TilesInLayer:
        factors = getattr(layer, "weight_scale_2", layer.weight_global_scale).data
        by_part = factors if self.divisors is None else self.divisors
        if by_part.numel() > 1:
            by_part = by_part.repeat_interleave(by_part.new_tensor(layer.logical_widths, dtype=torch.long))
        weight = weight_of(layer.weight.data, layer.weight_scale.data, by_part, divides=self.divisors is not None)
        return TilesInLayer.put(layer, weight._packed(), "weight", "weight_scale")

    def restore(self, layer: Any) -> None:
        codes, scales = codes_and_scales(self.tiles.of(layer))
        replace_parameter(layer, "weight", codes)
        replace_parameter(layer, "weight_scale", scales)


def weight_of(codes: Tensor, scales: Tensor, global_scales: Tensor, *, divides: bool) -> BlockWeight:
    """There is one global scale, or one for each row."""
    layout = Nvfp4Layout("weight", "global_scale", divides=divides)
    return layout.convert(len(codes), 2 * codes.shape[1], weight=codes, weight_scale=scales, global_scale=global_scales)


def codes_and_scales(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    rows = weight.row_major()
    assert isinstance(rows, TwoLevelRows)
    return nvfp4.parts_of(rows)[:2]


def _keeping_the_divisors(process: Callable[..., None]) -> Callable[..., None]:
    """This scheme overwrites them before it calls its kernel."""

    @functools.wraps(process)
    def keep_and_process(scheme: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(scheme.kernel, VllmRocmNvfp4LinearKernel):
            scheme.kernel.divisors = layer.weight_global_scale.data.clone()
        process(scheme, layer, *args, **kwargs)

    return keep_and_process


def prepare() -> None:
    hooks.require_attributes(kernels, f"_POSSIBLE_NVFP4_KERNELS _first_usable_kernel {_WEIGHT_ONLY_KERNEL}")
    hooks.require_instance_attributes(CompressedTensorsW4A4Fp4, "kernel")


def take_over(policy: Policy) -> None:
    VllmRocmNvfp4LinearKernel.lead(kernels._POSSIBLE_NVFP4_KERNELS, policy)
    hooks.replace(kernels, _WEIGHT_ONLY_KERNEL, VllmRocmNvfp4LinearKernel)
    process = _keeping_the_divisors(CompressedTensorsW4A4Fp4.process_weights_after_loading)
    hooks.replace(CompressedTensorsW4A4Fp4, "process_weights_after_loading", process)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return VllmRocmNvfp4LinearKernel.serves(layer)
