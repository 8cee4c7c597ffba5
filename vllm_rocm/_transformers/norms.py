"""transformers' norm layers. Their formulas differ between models and releases, so each is probed first."""

import copy
import functools
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._ops.norm import gated_rms_norm, rms_norm
from vllm_rocm._runtime.trace import TORCH, Route, record
from vllm_rocm._transformers.linears import align

_FAMILIES = re.compile(r"transformers\.models\.(llama|qwen|gemma|mistral|ministral|mixtral)\w*\.modeling_\w+")


class _Norm(nn.Module):
    """Goes before the original class, whose name and attributes the layer keeps."""

    weight: Tensor
    _original: type[nn.Module]
    _offset: float

    def _epsilon(self) -> float:
        return _epsilon_of(self)

    def _defers(self, x: Tensor) -> bool:
        """With another dtype in the weight, the classes disagree on the result's."""
        if self.weight.dtype != x.dtype and not torch.compiler.is_compiling():
            record(Route(TORCH, "the norm's weight has another dtype than its input"))
        return self.weight.dtype != x.dtype

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[0], self._original, self._offset), self.__dict__


class _PlainNorm(_Norm):
    def forward(self, hidden_states: Tensor) -> Any:
        if self._defers(hidden_states):
            return self._original.forward(self, hidden_states)
        return rms_norm(hidden_states, self.weight, self._epsilon(), weight_offset=self._offset)


class _GatedNorm(_Norm):
    def forward(self, hidden_states: Tensor, gate: Tensor) -> Any:
        if self._defers(hidden_states):
            return self._original.forward(self, hidden_states, gate)
        return gated_rms_norm(hidden_states, gate, self.weight, self._epsilon())


def swap_norms(model: nn.Module) -> None:
    for module in model.modules():
        kind: type = type(module)
        if _FAMILIES.fullmatch(kind.__module__) and "RMSNorm" in kind.__name__ and (found := _formula(module)):
            module.__class__ = _swapped(found[0], kind, found[1])
            align(module.get_parameter("weight"))


@functools.cache
def _swapped(ours: type, original: type, offset: float) -> Any:
    return type(original.__name__, (ours, original), {"_original": original, "_offset": offset, "__module__": __name__})


def _blank(ours: type, original: type, offset: float) -> Any:
    return object.__new__(_swapped(ours, original, offset))


def _epsilon_of(module: nn.Module) -> Any:
    state = module.__dict__
    return state["variance_epsilon"] if "variance_epsilon" in state else state.get("eps")


def _formula(module: nn.Module) -> tuple[type, float] | None:
    """Which of our formulas the layer computes, if any."""
    weight = module._parameters.get("weight")
    epsilon = _epsilon_of(module)
    arguments = list(inspect.signature(type(module).forward).parameters)[1:]
    gated = arguments[1:] == ["gate"]
    if weight is None or weight.dim() != 1 or not isinstance(epsilon, float) or len(arguments) != 1 + gated:
        return None

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float32, device="cpu")

    generator = torch.Generator().manual_seed(0)
    # The second row is small enough for epsilon to matter, and the third has a mean.
    x = random(1, 3, len(weight))
    x[:, 1] *= max(epsilon, 1e-12) ** 0.5
    x[:, 2] += 3
    gate = random(*x.shape)
    probe_weight = random(len(weight))
    probe = copy.copy(module)
    probe._parameters = {**module._parameters, "weight": nn.Parameter(probe_weight, requires_grad=False)}
    try:
        theirs = type(module).forward(probe, *(x, gate)[: 1 + gated])
    except (RuntimeError, TypeError):
        return None
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    for offset in (0.0,) if gated else (0.0, 1.0):
        ours = normed * (probe_weight + offset) * (nn.functional.silu(gate) if gated else 1)
        if isinstance(theirs, Tensor) and theirs.shape == ours.shape and torch.allclose(theirs, ours, 1e-4, 1e-5):
            return _GatedNorm if gated else _PlainNorm, offset
    return None
