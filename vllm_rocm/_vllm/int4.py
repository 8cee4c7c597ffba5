"""A W4A16 kernel for the layers, GPTQ and compressed-tensors among them, that let vLLM choose one."""

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.model_executor.parameter import permute_param_layout_
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

from vllm_rocm import _plan
from vllm_rocm._ops.int4 import int4_product
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._weights.int4 import Int4Tensors, validated
from vllm_rocm._weights.nibbles import EVEN_FIRST, IN_ORDER, pack, slabs, unpack


class VllmRocmW4A16LinearKernel(MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # It is only registered when the build covers every card.

    @classmethod
    def can_implement(cls, c: MPLinearLayerConfig) -> tuple[bool, str | None]:
        if c.weight_type != (scalar_types.uint4 if c.zero_points else scalar_types.uint4b8):
            return False, f"the weights are {c.weight_type}; expected uint4 with zero points, or uint4b8 without"
        if c.out_type not in (None, c.act_type):
            return False, "the output must have the activations' dtype"
        k, m = c.partition_weight_shape
        group = k if c.group_size in (-1, c.full_weight_shape[0]) else c.group_size
        problem = _plan.GemmProblem("int4_gemm", c.act_type, 1, m, k, group_size=group, scale_dtype=c.act_type)
        # This op's limits are the same on every arch.
        reason = _plan.gemm_unsupported(_plan.archs()[0], problem)
        return reason is None, reason

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self._transform_param(layer, self.w_q_name, lambda weight: _repacked(_by_rows(weight, packed_dim=1)))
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


def _by_rows(parameter: Tensor, **packing: int) -> Tensor:
    """With the output features first, however the checkpoint had them."""
    return permute_param_layout_(parameter, input_dim=1, output_dim=0, **packing).data.contiguous()


def _repacked(words: Tensor) -> Tensor:
    return torch.cat(
        [pack(unpack(words[rows], IN_ORDER), EVEN_FIRST) for rows in slabs(len(words), 8 * words.shape[1])]
    )


def prepare() -> None:
    # A `has_g_idx` here, as older releases had, would mean reordered columns.
    fields = "full_weight_shape partition_weight_shape weight_type act_type group_size zero_points out_type"
    hooks.require_parameters(MPLinearLayerConfig, fields)
    hooks.require_parameters(MPLinearKernel.__init__, "c w_q_param_name w_s_param_name w_zp_param_name")
    hooks.require_parameters(MPLinearKernel.apply_weights, "layer x bias")
    hooks.require_parameters(MPLinearKernel._transform_param, "layer name fn")
    hooks.require_parameters(MPLinearKernel._get_weight_params, "layer")
    hooks.require_attributes(kernels, "_POSSIBLE_KERNELS")
    hooks.require_attributes(envs, "VLLM_BATCH_INVARIANT")
    if missing := VllmRocmW4A16LinearKernel.__abstractmethods__:
        raise hooks.HookChangedError(f"MPLinearKernel also needs {', '.join(sorted(missing))}")


def take_over(policy: Policy) -> str | None:
    if not policy.prefers_ours or envs.VLLM_BATCH_INVARIANT:
        return None
    # `register_linear_kernel` would put it last, behind a Triton kernel that takes everything.
    kernels._POSSIBLE_KERNELS[PlatformEnum.ROCM].insert(0, VllmRocmW4A16LinearKernel)
    return "int4"
