"""vLLM's three RMS norm layers, on our kernels where they compute the same thing."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_cached_compilation_config
from vllm.model_executor import custom_op
from vllm.model_executor.layers import layernorm

from vllm_rocm._ops.norm import fused_add_rms_norm, gated_rms_norm, rms_norm
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.policy import Policy

Normed = Tensor | tuple[Tensor, Tensor]


class _OursFirst:
    """Goes before a layer of vLLM's. `_ours` gives the result, or None for a call that is vLLM's."""

    name: str

    def dispatch_forward(self, *args: Any, **kwargs: Any) -> Any:
        # Wrapping vLLM's choice covers both `forward_hip` and, under Inductor, `forward_native`.
        self._theirs = super().dispatch_forward(*args, **kwargs)  # type: ignore[misc]
        is_disabled = f"-{self.name}" in get_cached_compilation_config().custom_ops
        return self._theirs if is_disabled else self._forward

    def _forward(self, *args: Any, **kwargs: Any) -> Normed:
        result = self._ours(*args, **kwargs)
        return self._theirs(*args, **kwargs) if result is None else result

    def _ours(self, *args: Any, **kwargs: Any) -> Normed | None:
        raise NotImplementedError


class RMSNorm(_OursFirst, layernorm.RMSNorm):
    def _ours(self, x: Tensor, residual: Tensor | None = None) -> Normed | None:
        weight = self.weight.data if (self.pass_weight if residual is None else self.pass_weight_add) else None
        if self.variance_size_override is not None or not _fits(x, residual, weight) or x is residual:
            return None
        if residual is None:
            return rms_norm(x, weight, self.variance_epsilon)
        # This layer's callers give up both inputs.
        return fused_add_rms_norm(x.contiguous(), residual.contiguous(), weight, self.variance_epsilon)


class GemmaRMSNorm(_OursFirst, layernorm.GemmaRMSNorm):
    def _ours(self, x: Tensor, residual: Tensor | None = None) -> Normed | None:
        weight = self.weight.data
        if not _fits(x, residual, weight):
            return None
        if residual is None:
            return rms_norm(x, weight, self.variance_epsilon, weight_offset=1.0)
        # This layer's callers may still read both inputs.
        x, residual = (t.clone(memory_format=torch.contiguous_format) for t in (x, residual))
        return fused_add_rms_norm(x, residual, weight, self.variance_epsilon, weight_offset=1.0)


class RMSNormGated(_OursFirst, layernorm.RMSNormGated):
    def _ours(self, x: Tensor, z: Tensor | None = None) -> Tensor | None:
        weight = self.weight.data
        if not _fits(x, z, weight) or self.group_size not in (None, x.shape[-1]):
            return None
        if z is None:
            return rms_norm(x, weight, self.eps)
        if not self.norm_before_gate or self.activation not in ("silu", "swish", "sigmoid"):
            return None
        return gated_rms_norm(x, z, weight, self.eps, activation=self.activation)


def _fits(x: Tensor, other: Tensor | None, weight: Tensor | None) -> bool:
    return (
        x.dtype in (*HALVES, torch.float32)
        and (other is None or (other.shape == x.shape and other.dtype == x.dtype))
        and (weight is None or (weight.shape == x.shape[-1:] and weight.dtype in (x.dtype, torch.float32)))
    )


# Each class with its constructor's parameters, its second input, and the attributes that it reads.
_HOOKS: dict[Any, tuple[str, str, str]] = {
    RMSNorm: (
        "hidden_size eps var_hidden_size has_weight dtype",
        "residual",
        "weight variance_epsilon variance_size_override pass_weight pass_weight_add",
    ),
    GemmaRMSNorm: ("hidden_size eps", "residual", "weight variance_epsilon"),
    RMSNormGated: (
        "hidden_size eps group_size norm_before_gate device dtype activation",
        "z",
        "weight eps group_size norm_before_gate activation",
    ),
}


def prepare() -> None:
    hooks.require_attributes(envs, "VLLM_BATCH_INVARIANT")
    hooks.require_attributes(custom_op, "op_registry_oot")
    hooks.require_attributes(custom_op.CustomOp, "register_oot dispatch_forward")
    for ours, (options, second_input, attributes) in _HOOKS.items():
        theirs = getattr(layernorm, ours.__name__)
        hooks.require_parameters(theirs.__init__, options)
        hooks.require_parameters(theirs.forward_native, f"x {second_input}")
        hooks.require_instance_attributes(theirs, attributes)


def take_over(policy: Policy) -> str | None:
    if not policy.prefers_ours or envs.VLLM_BATCH_INVARIANT:
        return None
    if claimed := [ours.__name__ for ours in _HOOKS if ours.__name__ in custom_op.op_registry_oot]:
        raise hooks.HookChangedError(f"another plugin has replaced {', '.join(claimed)}")
    for ours in _HOOKS:
        custom_op.CustomOp.register_oot(ours, name=ours.__name__)
        del ours.name  # Registering renames the op, and then `custom_ops=["+rms_norm"]` would miss it.
    return "norms"
