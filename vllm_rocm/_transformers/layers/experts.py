"""The modules that transformers runs through its ExpertsInterface.

Their class changes, as other layers' does, and their config's choice of implementation stays. That implementation is
then the fallback, and choosing another can't hand it a quantized weight that it would misread.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._ops.core.layout import empty_rows, row_alignment
from vllm_rocm._ops.moe.experts import MOE, Experts
from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.trace import record_fallback
from vllm_rocm._transformers.layers.classes import Subclassed, change_class, extend_class
from vllm_rocm._transformers.layers.expert_gates import ExpertActivation, gate_of, gate_settings
from vllm_rocm._transformers.layers.stock_code import has_own_forward, is_stock, module_of
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.reads_as_tensor import ReadOnlyCopy

PROJECTIONS = ("gate_up_proj", "down_proj")

_BIASES = tuple(f"{name}_bias" for name in PROJECTIONS)
_INTERFACE = "transformers.integrations.moe"
_UNKNOWN_GATE = "the experts' activation is not SiLU, GELU's tanh form or gpt-oss's, or it has a hook"


@pickled_as("AcceleratedExperts")
class AcceleratedExperts(Subclassed):
    _sizes: tuple[int, int, int]  # For when no parameter shows them.
    _gate: ExpertActivation | None
    _gate_settings: tuple[Any, ...] = ()

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        stock_forward = super().forward  # type: ignore[misc]
        x, ids, weights = inspect.signature(stock_forward).bind(*args, **kwargs).args if kwargs else args
        if reason := self.why_not():
            record_fallback(reason)
            if self.is_quantized():
                return _dense_twin(self, x.dtype).forward(*args, **kwargs)
            return stock_forward(*args, **kwargs)
        experts = self.as_values()
        if self.is_quantized():
            return experts(x, weights, ids)
        if x.dim() != 2 or x.dtype != self.down_proj.dtype:
            record_fallback("the experts' input is not a matrix of their own dtype")
            return stock_forward(*args, **kwargs)
        arguments = experts.arguments(x, weights, ids)
        # A compiled op falls back to the reference, which reads the ids on the host. A graph can't do that.
        if torch.compiler.is_compiling() and not (_suit_a_kernel(experts) and MOE.compiles_as_op(*arguments)):
            return stock_forward(*args, **kwargs)
        return MOE(*arguments, fallback=lambda *_: stock_forward(*args, **kwargs))

    def _save_to_state_dict(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """safetensors refuses the strides that we give a transposed parameter, so the state holds a copy of it."""
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        for key in (prefix + name for name in PROJECTIONS if name in self._parameters and not keep_vars):
            if not destination[key].is_contiguous() and not destination[key].is_meta:
                # The card may have no room for it. As an inference tensor it refuses a write even once it is detached.
                with torch.inference_mode():
                    destination[key] = destination[key].contiguous().cpu().as_subclass(ReadOnlyCopy)

    def _load_from_state_dict(self: Any, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """Such a copy can't become a parameter, as `assign=True` would make it."""
        for name, parameter in self._parameters.items():
            value = state.get(prefix + name)
            if isinstance(value, ReadOnlyCopy) and metadata.get("assign_to_params_buffers"):
                device = value.device if parameter.is_meta else parameter.device
                state[prefix + name] = value.mT.to(device, copy=True, memory_format=torch.contiguous_format).mT
        super()._load_from_state_dict(state, prefix, metadata, *rest)  # type: ignore[misc]

    def is_quantized(self: Any) -> bool:
        return any(name in self._modules for name in PROJECTIONS)

    def why_not(self: Any) -> str | None:
        """What has changed since the module was taken over. A compiled graph keeps the answer that it first got."""
        if not torch.compiler.is_compiling():
            if self._gate_settings != (settings := gate_settings(self)):
                self._gate = gate_of(self, sizes_of(self)[2])
                self._gate_settings = settings
            if reason := _why_implementation_is_foreign(self):
                return reason
        return None if self._gate else _UNKNOWN_GATE

    def as_values(self: Any) -> Experts:
        biases = (getattr(self, name) if self.has_bias else None for name in _BIASES)
        return Experts.of(*(rows_of(self, name) for name in PROJECTIONS), *biases, *self._gate)


def _dense_twin(module: Any, dtype: torch.dtype) -> nn.Module:
    """For one call of transformers' own code, which can't read quantized weights. It shares all else with `module`."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules), _parameters=dict(module._parameters))
    for name in PROJECTIONS:
        if name in module._modules:
            install_dense_experts(twin, name, module._modules[name].dequantize().to(dtype))
    return twin


def _suit_a_kernel(dense: Experts) -> bool:
    """As far as can be told while a graph is traced, when tensors have no card and no address."""
    return all(
        w.dtype in HALVES and w.shape[2] % 8 == 0 and w.stride(2) == 1 and (bias is None or bias.dtype == w.dtype)
        for (_, w, *_), bias in (dense.gate_up, dense.down)
    )


def uses_the_interface(module: nn.Module) -> bool:
    return isinstance(module, AcceleratedExperts) or module_of(type(module).forward) == _INTERFACE


def _why_implementation_is_foreign(module: Any) -> str | None:
    name = module.config._experts_implementation
    function = sys.modules[_INTERFACE].ALL_EXPERTS_FUNCTIONS.get(name)
    if module_of(module._original.forward) != _INTERFACE or not (function is None or is_stock(function)):
        return f"the experts' implementation, {name}, has been replaced or is not transformers' own"
    return None


def why_experts_stay(module: Any) -> str | None:
    """For a module that uses the interface."""
    if has_own_forward(module):
        return "the experts' forward has been replaced"
    if isinstance(module, AcceleratedExperts):
        return module.why_not()
    if not module.has_gate:
        return "the experts have no gate"
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    expected = {*PROJECTIONS, *(_BIASES if module.has_bias else ())}
    if getattr(module, "has_post_expert_norm", False) or tensors.keys() != expected:
        return "the experts compute more than a gated MLP"
    if any(type(tensors[name]) is not nn.Parameter or tensors[name].dim() != 3 for name in PROJECTIONS):
        return "the experts' weights are not plain stacks of matrices"
    return None if gate_of(module, sizes_of(module)[2]) else _UNKNOWN_GATE


def sizes_of(module: Any) -> tuple[int, int, int]:
    """The experts, the hidden size and the width."""
    if "down_proj" not in module._parameters and isinstance(module, AcceleratedExperts):
        return module._sizes
    return tuple(rows_of(module, "down_proj").shape)


def expert_shape(module: Any, projection: str) -> tuple[int, int]:
    """The m and k of one expert."""
    _, hidden, width = sizes_of(module)
    return (hidden, width) if projection == "down_proj" else (2 * width, hidden)


def rows_of(module: Any, projection: str) -> Any:
    """The projection as `moe` takes it."""
    weight = getattr(module, projection)
    return weight.mT if module.is_transposed and isinstance(weight, Tensor) else weight


def our_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that we have taken over, or can."""
    return {name: m for name, m in model.named_modules() if uses_the_interface(m) and not why_experts_stay(m)}


def take_over(module: Any) -> None:
    module._sizes = sizes_of(module)
    if not isinstance(module, AcceleratedExperts):
        extend_class(module, AcceleratedExperts)
        module.why_not()


def swap_experts(model: nn.Module) -> None:
    for module in our_experts(model).values():
        take_over(module)
        for name in PROJECTIONS:
            rows = rows_of(module, name)
            # The parameter keeps its shape and its values. Only its strides and its address may change.
            if isinstance(rows, Tensor) and rows.shape[2] % 8 == 0 and row_alignment(rows) < 16:
                rows = empty_rows(rows, *rows.shape).copy_(rows.detach())
                getattr(module, name).data = rows.mT if module.is_transposed else rows


def install_quantized_experts(module: Any, projection: str, weight: QuantizedWeight) -> None:
    """`weight` has each expert's rows in turn, in the order that the module's gate expects."""
    take_over(module)
    module._parameters.pop(projection, None)
    module.add_module(projection, weight)


def install_dense_experts(module: Any, projection: str, matrix: Tensor) -> None:
    """This leaves the module to transformers."""
    rows = matrix.unflatten(0, (-1, expert_shape(module, projection)[0]))
    module._modules.pop(projection, None)
    module.register_parameter(projection, nn.Parameter(rows.mT if module.is_transposed else rows, requires_grad=False))
    if hasattr(module, "_original") and not module.is_quantized():
        change_class(module, module._original)


def is_router(model: nn.Module, name: str) -> bool:
    """Whether the module lies beside experts, and chooses or weighs them."""
    steps = name.split(".")
    named = (at for at, step in enumerate(steps) if step in ("gate", "shared_expert_gate") or "router" in step)
    return any("experts" in model.get_submodule(".".join(steps[:at]))._modules for at in named)
