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
from vllm_rocm._eligibility import HALVES
from vllm_rocm._int4.linear import product
from vllm_rocm._int4.nibbles import EVEN_FIRST, IN_ORDER, pack, slabs, unpack
from vllm_rocm._int4.parts import Parts, validated
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.policy import Policy


class VllmRocmW4A16LinearKernel(MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # It is only registered when the build covers every card.

    @classmethod
    def can_implement(cls, c: MPLinearLayerConfig) -> tuple[bool, str | None]:
        if c.weight_type != (scalar_types.uint4 if c.zero_points else scalar_types.uint4b8):
            return False, f"it takes uint4 with zero points or uint4b8 without, not {c.weight_type}"
        if c.act_type not in HALVES or c.out_type not in (None, c.act_type):
            return False, "it takes float16 or bfloat16 activations, and gives the same"
        k = c.partition_weight_shape[0]
        group = k if c.group_size in (-1, c.full_weight_shape[0]) else c.group_size
        if not _plan.is_int4_group(group, k):
            return False, f"it has no kernel for groups of {group} over k = {k}"
        return True, None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self._transform_param(layer, self.w_q_name, lambda weight: _repacked(_by_rows(weight, packed_dim=1)))
        self._transform_param(layer, self.w_s_name, _by_rows)
        if self.config.zero_points:
            self._transform_param(layer, self.w_zp_name, lambda zeros: _by_rows(zeros, packed_dim=0))
        validated(self._parts(layer))

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return product(x, self._parts(layer), bias)

    def _parts(self, layer: nn.Module) -> Parts:
        packed, scales, zeros = self._get_weight_params(layer)
        # A symmetric GPTQ layer holds zero points too, which mean nothing.
        return Parts(packed.data, scales.data, zeros.data if self.config.zero_points else None, None)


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
