"""vLLM's three RMS norm layers and their subclasses, on our kernels where they compute the same thing."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import CompilationMode, get_cached_compilation_config
from vllm.model_executor.layers import layernorm

from vllm_rocm._ops.norm import fused_add_rms_norm, gated_rms_norm, rms_norm
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._vllm import hooks, report, self_check, signatures
from vllm_rocm._vllm.policy import Policy

Normed = Tensor | tuple[Tensor, Tensor]


def _plain(layer: Any, x: Tensor, residual: Tensor | None = None) -> Normed:
    weight = layer.weight.data if (layer.pass_weight if residual is None else layer.pass_weight_add) else None
    if _leaves_call(x, residual, weight) or (x is residual and report.leaves_call("norms", "x is its own residual")):
        return layer.vllms_forward(x, residual)
    if residual is None:
        return rms_norm(x, weight, layer.variance_epsilon)
    # This layer's callers give up both inputs.
    return fused_add_rms_norm(x.contiguous(), residual.contiguous(), weight, layer.variance_epsilon)


def _gemma(layer: Any, x: Tensor, residual: Tensor | None = None) -> Normed:
    weight = layer.weight.data
    if _leaves_call(x, residual, weight):
        return layer.vllms_forward(x, residual)
    if residual is None:
        return rms_norm(x, weight, layer.variance_epsilon, weight_offset=1.0)
    # This layer's callers may still read both inputs.
    x, residual = (t.clone(memory_format=torch.contiguous_format) for t in (x, residual))
    return fused_add_rms_norm(x, residual, weight, layer.variance_epsilon, weight_offset=1.0)


def _gated(layer: Any, x: Tensor, z: Tensor | None = None) -> Normed:
    weight = layer.weight.data
    is_gate_first = z is not None and not layer.norm_before_gate
    if _leaves_call(x, z, weight) or (is_gate_first and report.leaves_call("norms", "the gate precedes the norm")):
        return layer.vllms_forward(x, z)
    if z is None:
        return rms_norm(x, weight, layer.eps)
    return gated_rms_norm(x, z, weight, layer.eps, activation=layer.activation)


def _leaves_call(x: Tensor, other: Tensor | None, weight: Tensor | None) -> bool:
    fits = (
        x.dtype in (*HALVES, torch.float32)
        and (other is None or (other.shape == x.shape and other.dtype == x.dtype))
        and (weight is None or (weight.shape == x.shape[-1:] and weight.dtype in (x.dtype, torch.float32)))
    )
    return not fits and report.leaves_call("norms", "their shapes or dtypes are mixed")


class _Kind(NamedTuple):
    forward: Callable[..., Normed]
    options: str  # The constructor's parameters.
    is_hand_written: bool = False


_KINDS = {
    "RMSNorm": _Kind(_plain, "hidden_size eps var_hidden_size has_weight dtype", is_hand_written=True),
    "GemmaRMSNorm": _Kind(_gemma, "hidden_size eps"),
    "RMSNormGated": _Kind(_gated, "hidden_size eps group_size norm_before_gate device dtype activation"),
}
_FORWARDS = ("forward_native", "forward_cuda", "forward_hip")


def _why_not(policy: Policy, theirs: type, layer: Any) -> str | None:
    if option := signatures.new_option(layer):
        return option
    compilation = get_cached_compilation_config()
    if f"-{layer.name}" in compilation.custom_ops:
        return f"custom_ops has -{layer.name}"
    if not layer.enabled() and compilation.mode != CompilationMode.NONE and compilation.backend == "inductor":
        return "Inductor fuses them with their neighbours"
    if any(getattr(type(layer), name) is not getattr(theirs, name) for name in _FORWARDS):
        return f"the layer is a {type(layer).__name__}"
    if not policy.prefers_ours and (_KINDS[theirs.__name__].is_hand_written or rocm_aiter_ops.is_enabled()):
        return "it has a kernel of its own"
    width = layer.weight.shape[-1]
    if getattr(layer, "variance_size_override", None) or getattr(layer, "group_size", None) not in (None, width):
        return "a norm covers part of a row"
    if getattr(layer, "activation", "silu") not in ("silu", "swish", "sigmoid"):
        return f"the gate's activation is {layer.activation}"
    dtypes = HALVES if layer.weight.dtype == torch.float32 else (layer.weight.dtype,)
    return next(filter(None, (self_check.why_not("norms", dtype, theirs.__name__) for dtype in dtypes)), None)


def _vllms_forward(layer: Any, *args: Any, **kwargs: Any) -> Normed:
    return layer.vllms_forward(*args, **kwargs)


def _adapted_forward(theirs: type) -> Callable[..., Normed]:
    widest = signatures.widest(getattr(theirs, name) for name in _FORWARDS if name in vars(theirs))
    return signatures.adapted("norms", _KINDS[theirs.__name__].forward, widest, _vllms_forward)


def _take_over_class(policy: Policy, theirs: Any) -> None:
    """`register_oot` matches a class by its exact name, so the subclasses that Llama and Qwen2 use would escape it."""
    build = theirs.__init__
    forward = _adapted_forward(theirs)

    @functools.wraps(build)
    def build_and_choose(layer: Any, *args: Any, **kwargs: Any) -> None:
        build(layer, *args, **kwargs)
        with report.skipping_on_error("norms"):
            if not report.leaves("norms", _why_not(policy, theirs, layer)):
                layer.vllms_forward = layer._forward_method
                layer._forward_method = MethodType(forward, layer)

    hooks.replace(theirs, "__init__", build_and_choose)


def prepare() -> None:
    for name, kind in _KINDS.items():
        theirs = getattr(layernorm, name)
        signatures.watch_constructor(theirs, kind.options)
        _adapted_forward(theirs)  # It raises now, before any of the three is taken over.


def take_over(policy: Policy) -> None:
    for name in _KINDS:
        _take_over_class(policy, getattr(layernorm, name))


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    name = type(layer).__name__
    is_hypers = name == "GroupedGemmaRMSNorm"  # That feature reports it.
    if name.endswith("RMSNorm") and not is_hypers and not isinstance(layer, layernorm.CustomOp):
        report.leaves("norms", f"the layer is a {name}")
    return hasattr(layer, "vllms_forward")
