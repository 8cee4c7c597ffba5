"""A layer of experts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import vllms_copy
from vllm_rocm._vllm.gptq.tensors import NAMES, GptqFormat
from vllm_rocm._vllm.moe.block_storage import checked_spec
from vllm_rocm._vllm.moe.storage import QuantizedStorage
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.row_major import WHOLE_ROW


class GptqExpertsMethod(FusedMoEMethodBase):
    """It only loads the tensors. The feature `experts` puts its own method in front of this one, as it does vLLM's."""

    def __init__(self, gptq: GptqFormat, moe: FusedMoEConfig) -> None:
        super().__init__(moe)
        self.gptq = gptq

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: object, moe_parallel_config: object
    ) -> tuple[int, int]:
        """A layer calls this first, and it is reached only if no method stands in front."""
        self.gptq.refuse("the feature `experts` has left it, and the log says why")

    def get_fused_moe_quant_config(self, *_: Any, **__: Any) -> None:
        return None

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int,
        params_dtype: torch.dtype, **extra_weight_attrs: Any,
    ) -> None:  # fmt: skip
        width = intermediate_size_per_partition
        sides = {"w13": (2 * width, hidden_size, hidden_size), "w2": (hidden_size, width, width * self.moe.tp_size)}
        for side, (m, k, whole_k) in sides.items():
            for name, blank in self.gptq.blanks(m, k, params_dtype, num_experts).items():
                loader = functools.partial(self._load, extra_weight_attrs["weight_loader"], name, k, whole_k)
                parameter = nn.Parameter(blank, requires_grad=False)
                set_weight_attrs(parameter, {"is_transposed": True, "quant_method": "group", "weight_loader": loader})
                layer.register_parameter(f"{side}_{name}", parameter)

    def _load(
        self, load: Callable[..., Any], name: str, k: int, whole_k: int, param: Tensor, loaded_weight: Tensor,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        return load(param, self.gptq.in_held_groups(name, loaded_weight, k, whole_k), *args, **kwargs)


class GptqStorage(QuantizedStorage):
    def __init__(self, method: GptqExpertsMethod) -> None:
        gptq = method.gptq
        self.row_lengths = {"w13": method.moe.hidden_dim, "w2": method.moe.intermediate_size_per_partition}
        if method.moe.has_bias:
            raise UnsupportedError("GPTQ's experts have a bias")
        if reason := gptq.why_not_in_words(*self.row_lengths.values()):
            raise UnsupportedError(reason)
        smallest = min(map(gptq.held_group_size, self.row_lengths.values())) if gptq.group_size > 0 else WHOLE_ROW
        super().__init__(checked_spec(gptq.bits, smallest), gptq.checkpoint, *NAMES)
        self.layout = gptq.layout()

    def weight_of(self, layer: Any, side: str, *loaded: Tensor) -> QuantizedWeight:
        tensors = {name: tensor.transpose(0, 1).flatten(1) for name, tensor in zip(NAMES, loaded, strict=True)}
        return self.layout.convert(tensors["scales"].shape[1], self.row_lengths[side], **tensors)

    def loaded_codes(self, layer: Any, side: str) -> Tensor:
        vllms_copy.refuse("experts")
