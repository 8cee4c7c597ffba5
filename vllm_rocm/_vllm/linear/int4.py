"""A W4A16 kernel for the layers, GPTQ and compressed-tensors among them, that let vLLM choose one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import MPLinearLayerConfig
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from vllm_rocm import _plan
from vllm_rocm._ops.core.layout import MAX_ALIGNMENT
from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._vllm import hooks, probe
from vllm_rocm._vllm.linear import awq
from vllm_rocm._vllm.linear.mixed_precision import MixedPrecisionKernel, by_rows, group_size_of
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._vllm.tiles import TilesInLayer
from vllm_rocm._weights import int4_packing
from vllm_rocm._weights.int4 import INT4, Int4Weight
from vllm_rocm._weights.nibbles import reorder_in_place
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.row_major import RowMajorWeight

# This kernel takes the tensors of an Int4Weight's state, so `tune` can time it.
_TIMED_KERNEL = "RDNAHybridW4A16LinearKernel"


class VllmRocmW4A16LinearKernel(MixedPrecisionKernel):
    feature = "int4"

    @classmethod
    def is_for(cls, config: MPLinearLayerConfig) -> bool:
        return config.weight_type in (scalar_types.uint4, scalar_types.uint4b8)

    @classmethod
    def variant_of(cls, config: MPLinearLayerConfig) -> tuple[bool]:
        return (config.zero_points,)

    @classmethod
    def unsupported(cls, config: MPLinearLayerConfig) -> str | None:
        if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
            return f"the weights are {config.weight_type}, and not uint4 with zero points or uint4b8 without"
        return super().unsupported(config) or _layout(config).why_unsupported(config.act_type)

    @classmethod
    def has_won(cls, config: MPLinearLayerConfig, rival: type | None) -> bool:
        """A layer has one layout, so it is ours or vLLM's at every number of tokens."""
        if getattr(rival, "__name__", None) != _TIMED_KERNEL:
            return False
        layout = _layout(config)
        return cls.policy.won(*{layout.tuning_key(config.act_type, n + 1) for n in range(_plan.MAX_SKINNY_TOKENS)})

    def convert(self, layer: nn.Module) -> TilesInLayer:
        self._transform_param(layer, self.w_q_name, lambda weight: reorder_in_place(by_rows(weight, packed_dim=1)))
        zeros = self.put_groups_by_rows(layer)
        weight = Int4Weight(*(getattr(layer, name).data for name in (self.w_q_name, self.w_s_name, *zeros)))
        return TilesInLayer.put(layer, weight._packed(), self.w_q_name, *zeros, self.w_s_name)

    def restore(self, layer: nn.Module) -> None:
        """To compressed-tensors' layout."""
        _, packed, scales, zeros, _ = self.tiles.of(layer).row_major()
        int4_packing.to_compressed_tensors(packed, scales, zeros)
        self.set_parameters(layer, packed, scales, zeros)


def _layout(config: MPLinearLayerConfig) -> WeightLayout:
    k, m = config.partition_weight_shape
    return WeightLayout(INT4.id, m, k, MAX_ALIGNMENT, group_size_of(config), config.act_type)


def vllms_kernel(x: Tensor, packing: int, tiles: Tensor, m: int, *rest: Any) -> Callable[..., Tensor] | None:
    """vLLM's product, if it would give this call to its HIP kernel."""
    weight = PackedWeight(packing, tiles, m, x.shape[1])
    if weight.tiling.format != INT4.id:
        return None
    shape = weight.k, m
    group = weight.tiling.group_size
    config = MPLinearLayerConfig(shape, shape, scalar_types.uint4, x.dtype, group, zero_points=True)
    if getattr(VllmRocmW4A16LinearKernel.vllms_choice(config), "__name__", None) != _TIMED_KERNEL:
        return None
    theirs = kernels.mixed_precision.rdna_hybrid_w4a16._rdna_hybrid_w4a16_apply_impl
    units = current_platform.num_compute_units()

    # The timer rotates copies of the tiles, and calls with each of them once before it times any.
    @functools.cache
    def row_major(tiles: Tensor) -> RowMajorWeight:
        return weight._replace(data=tiles).row_major()

    def product(x: Tensor, packing: int, tiles: Tensor, m: int, exceeds_fp16: bool, bias: Tensor | None) -> Tensor:
        _, packed, scales, zeros, _ = row_major(tiles)
        return theirs(x, packed.view(torch.int8), scales, zeros, bias, units, group)

    is_hip = probe.kernel_of(product, x, packing, tiles, m, *rest) not in (probe.BLAS, probe.ANOTHER_LIBRARY)
    return product if is_hip else None


def prepare() -> None:
    hooks.require_attributes(kernels, "_POSSIBLE_KERNELS choose_mp_linear_kernel")
    awq.prepare()


def take_over(policy: Policy) -> None:
    VllmRocmW4A16LinearKernel.lead(kernels._POSSIBLE_KERNELS, policy)
    awq.take_over()


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return VllmRocmW4A16LinearKernel.serves(layer) or awq.runs(layer)
