"""A W4A16 kernel for the layers, GPTQ and compressed-tensors among them, that let vLLM choose one."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.model_executor.parameter import permute_param_layout_
from vllm.platforms import PlatformEnum, current_platform
from vllm.scalar_type import scalar_types

from vllm_rocm._ops.formats import WeightLayout
from vllm_rocm._ops.int4 import int4_product, unsupported_int4
from vllm_rocm._vllm import awq, hooks
from vllm_rocm._vllm.kernel_lists import ListedKernel, first_able
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._weights.int4 import Int4Tensors, validated
from vllm_rocm._weights.nibbles import reorder_in_place

# This kernel's weights are laid out as ours are, so `tune` can time it. With more tokens it calls Triton.
_TIMED_KERNEL = "RDNAHybridW4A16LinearKernel"
_TIMED_TOKENS = (1, 2, 4)


class VllmRocmW4A16LinearKernel(ListedKernel, MPLinearKernel):
    family = "int4"

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def dtype_of(cls, config: MPLinearLayerConfig) -> torch.dtype:
        return config.act_type

    @classmethod
    def unsupported(cls, config: MPLinearLayerConfig) -> str | None:
        if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
            return f"the weights are {config.weight_type}, and not uint4 with zero points or uint4b8 without"
        if config.out_type not in (None, config.act_type):
            return "the output's dtype is not the activations'"
        return unsupported_int4(config.act_type, *_sizes(config))

    @classmethod
    def has_won(cls, config: MPLinearLayerConfig) -> bool:
        """A layer has one layout, so it is ours or vLLM's at every number of tokens."""
        if getattr(first_able(cls.rivals, config), "__name__", None) != _TIMED_KERNEL:
            return False
        m, k, group = _sizes(config)
        layout = WeightLayout("int4", m, k, 0, group, config.act_type)
        return cls.policy.won(*(layout.tuning_key(config.act_type, n) for n in _TIMED_TOKENS))

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self._transform_param(layer, self.w_q_name, lambda weight: reorder_in_place(_by_rows(weight, packed_dim=1)))
        self._transform_param(layer, self.w_s_name, _by_rows)
        if self.config.zero_points:
            self._transform_param(layer, self.w_zp_name, lambda zeros: _by_rows(zeros, packed_dim=0))
        validated(self._tensors(layer))

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return int4_product(x, self._tensors(layer), bias)

    def _tensors(self, layer: nn.Module) -> Int4Tensors:
        packed, scales, zeros = self._get_weight_params(layer)
        # A symmetric GPTQ layer holds zero points too, which mean nothing.
        return Int4Tensors(packed.data, scales.data, zeros.data if self.config.zero_points else None, None)


def _sizes(config: MPLinearLayerConfig) -> tuple[int, int, int]:
    """m, k and the group size."""
    k, m = config.partition_weight_shape
    return m, k, k if config.group_size in (-1, config.full_weight_shape[0]) else config.group_size


def _by_rows(parameter: Tensor, **packing: int) -> Tensor:
    """With the output features first, however the checkpoint had them."""
    return permute_param_layout_(parameter, input_dim=1, output_dim=0, **packing).data.contiguous()


def vllms_kernel(x: Tensor, packed: Tensor, scales: Tensor, *_: object) -> Callable[..., Tensor] | None:
    shape = x.shape[1], len(packed)
    group = x.shape[1] // scales.shape[1]
    config = MPLinearLayerConfig(shape, shape, scalar_types.uint4, x.dtype, group, zero_points=True)
    theirs = tuple(k for k in kernels._POSSIBLE_KERNELS[PlatformEnum.ROCM] if not issubclass(k, ListedKernel))
    chosen = first_able(theirs, config)
    if len(x) not in _TIMED_TOKENS or chosen is None or chosen.__name__ != _TIMED_KERNEL:
        return None
    units = current_platform.num_compute_units()

    def product(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, order: None, bias: Tensor | None) -> Tensor:
        return torch.ops._rocm_C.wvSplitK_int4_g(packed.view(torch.int8), x, scales, zeros, bias, units, group)

    return product


def prepare() -> None:
    # A `has_g_idx` here, as older releases had, would mean reordered columns.
    fields = "full_weight_shape partition_weight_shape weight_type act_type group_size zero_points out_type"
    hooks.require_parameters(MPLinearLayerConfig, fields)
    hooks.require_parameters(MPLinearKernel.__init__, "c w_q_param_name w_s_param_name w_zp_param_name")
    hooks.require_parameters(MPLinearKernel.apply_weights, "layer x bias")
    hooks.require_parameters(MPLinearKernel._transform_param, "layer name fn")
    hooks.require_parameters(MPLinearKernel._get_weight_params, "layer")
    hooks.require_attributes(kernels, "_POSSIBLE_KERNELS")
    hooks.require_concrete(VllmRocmW4A16LinearKernel)
    awq.prepare()


def take_over(policy: Policy) -> None:
    VllmRocmW4A16LinearKernel.lead(kernels._POSSIBLE_KERNELS, policy)
    awq.take_over()


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return VllmRocmW4A16LinearKernel.serves(layer) or awq.runs(layer)
