"""Linear layers."""

import re
from collections import Counter

import torch
from torch import Tensor, nn

from vllm_rocm._ops.core.layout import aligned_copy
from vllm_rocm._ops.gemm.dense import linear
from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime.trace import record_fallback
from vllm_rocm._transformers.layers.classes import change_class
from vllm_rocm._transformers.layers.stock_code import has_own_forward, methods_of, names_in
from vllm_rocm._weights.quantized import QuantizedWeight

_SETS_UP = re.compile("init|reset|resize")
_ADAPTER = re.compile(r"lora_(A|B|a|b|up|down)$")
_TORCHS_FORWARD = nn.Linear.forward


@pickled_as("AcceleratedLinear")
class AcceleratedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if nn.Linear.forward is not _TORCHS_FORWARD:
            record_fallback("nn.Linear.forward has been replaced")
            return super().forward(input)
        return linear(input, self.weight, self.bias)


@pickled_as("QuantizedLinear")
class QuantizedLinear(nn.Module):
    in_features: int
    out_features: int
    weight: QuantizedWeight
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def why_linear_stays(module: nn.Module) -> str | None:
    if type(module) not in (nn.Linear, AcceleratedLinear, QuantizedLinear):
        return f"{type(module).__name__} is not a plain nn.Linear"
    if has_own_forward(module):
        return "the layer's forward has been replaced"
    return None


def swap_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            change_class(module, AcceleratedLinear)
            align(module.weight)


def untied_parameters(model: nn.Module) -> set[int]:
    """The ids of the plain parameters that only one module holds."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False) if _is_plain(p))
    return {parameter for parameter, count in owners.items() if count == 1}


def replaceable_linears(model: nn.Module) -> dict[str, nn.Linear]:
    """The layers whose weight no code needs as a tensor."""
    adapters = _adapters_parameters(model)
    written = set().union(*map(_names_beside_a_write, {type(module) for module in model.modules()}))
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not why_linear_stays(module) and name.rpartition(".")[2] not in written
        if id(module.weight) not in adapters and module.weight.numel()
    }


def _adapters_parameters(model: nn.Module) -> set[int]:
    """An adapter is small, and is trained, merged and saved as tensors. PEFT's layers list the names of theirs."""
    adapters = [module for name, module in model.named_modules() if _ADAPTER.search(name)]
    for module in model.modules():
        names = getattr(type(module), "adapter_layer_names", ())
        adapters += (child for name, child in module.named_children() if name in names)
        # Plain LoRA only calls the layer that it adapts. DoRA and the other kinds compute with its weight.
        if names and ("lora_A" not in names or getattr(module, "lora_variant", None)):
            adapters.append(module)
    return {id(parameter) for adapter in adapters for parameter in adapter.parameters()}


def _names_beside_a_write(kind: type) -> set[str]:
    """RWKV rescales some of its layers' weights in place as it runs, so those must stay tensors."""
    methods = (method for method in methods_of(kind) if not _SETS_UP.search(method.__name__))
    used = (set(names_in(method)) for method in methods)
    return set().union(*(names for names in used if "weight" in names and names & {"mul_", "div_", "add_", "sub_"}))


def install_quantized(module: nn.Module, weight: QuantizedWeight) -> None:
    module._parameters.pop("weight", None)
    change_class(module, QuantizedLinear)
    module.add_module("weight", weight)


def install_dense(module: nn.Module, weight: Tensor) -> None:
    module._modules.pop("weight", None)
    change_class(module, nn.Linear)
    module.register_parameter("weight", nn.Parameter(weight, requires_grad=False))


def align(weight: Tensor) -> None:
    """A weight mapped from a safetensors file may start anywhere. Moving it once spares a slow path on every call."""
    if _is_plain(weight) and not weight.is_meta and weight.data_ptr() & 15:
        weight.data = aligned_copy(weight.data)


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.layout is torch.strided
