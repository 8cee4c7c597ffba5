"""What our kernels in vLLM's list for integer weights and 16-bit activations have in common."""

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.model_executor.parameter import GroupQuantScaleParameter, PackedvLLMParameter, permute_param_layout_

from vllm_rocm._vllm.linear.kernel_lists import ListedKernel


class MixedPrecisionKernel(ListedKernel, MPLinearKernel):
    fields = "full_weight_shape partition_weight_shape weight_type act_type group_size zero_points out_type"

    @classmethod
    def choose(cls, config: MPLinearLayerConfig) -> type:
        return kernels.choose_mp_linear_kernel(config)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def dtype_of(cls, config: MPLinearLayerConfig) -> torch.dtype:
        return config.act_type

    @classmethod
    def unsupported(cls, config: MPLinearLayerConfig) -> str | None:
        return None if config.out_type in (None, config.act_type) else "the output's dtype is not the activations'"

    def put_groups_by_rows(self, layer: nn.Module) -> list[str]:
        """Those are the scales and the zero points. It returns the name of the latter, if the layer uses any."""
        self._transform_param(layer, self.w_s_name, by_rows)
        # A symmetric GPTQ layer holds zero points too, which mean nothing.
        zeros = [self.w_zp_name] if self.config.zero_points else []
        for name in zeros:
            self._transform_param(layer, name, lambda zeros: by_rows(zeros, packed_dim=0))
        return zeros

    def set_parameters(self, layer: nn.Module, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        """From tensors in compressed-tensors' layout."""
        layout: dict[str, Any] = {"input_dim": 1, "output_dim": 0, "weight_loader": None}
        factor = Fraction(32, self.config.weight_type.size_bits)
        setattr(layer, self.w_s_name, GroupQuantScaleParameter(data=scales, **layout))
        for name, words, dim in ((self.w_q_name, codes, 1), (self.w_zp_name, zeros, 0)):
            if words is not None:
                setattr(layer, name, PackedvLLMParameter(data=words, packed_dim=dim, packed_factor=factor, **layout))


def group_size_of(config: MPLinearLayerConfig) -> int:
    """In this rank's share of a row."""
    is_whole_row = config.group_size in (-1, config.full_weight_shape[0])
    return config.partition_weight_shape[0] if is_whole_row else config.group_size


def by_rows(parameter: Tensor, **packing: int) -> Tensor:
    """With the output features first, however the checkpoint had them."""
    return permute_param_layout_(parameter, input_dim=1, output_dim=0, **packing).data.contiguous()
