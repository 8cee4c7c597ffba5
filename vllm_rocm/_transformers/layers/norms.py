"""RMS norm layers. Their formulas differ between models and releases, so each is probed first."""

import copy
import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm_rocm._ops.core.eligibility import is_plain
from vllm_rocm._ops.norm import gated_rms_norm, rms_norm
from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime.trace import record_fallback
from vllm_rocm._transformers.layers.classes import Subclassed, change_class, extend_class
from vllm_rocm._transformers.layers.linears import align
from vllm_rocm._transformers.layers.stock_code import is_stock_code, methods_of, names_in, wrapped_functions

_EPSILON_NAMES = ("variance_epsilon", "eps", "epsilon")
_METHOD_NAMES = ("forward", "_norm")
_MAX_WIDTH = 1 << 20
_WEIGHTLESS_WIDTH = 96

# A probe can't see a side effect, or a branch that it did not take. Code that uses only these names has neither.
_ARITHMETIC = {
    *_EPSILON_NAMES, "torch", "nn", "F", "functional", "weight", "dtype", "float", "float32", "to", "type_as", "shape",
    "size", "pow", "square", "mean", "sqrt", "rsqrt", "silu", "sigmoid", "rms_norm", "normalized_shape", "_norm",
}  # fmt: skip


class AcceleratedNorm(Subclassed):
    """Each subclass is one formula of our ops."""

    inputs: ClassVar[int] = 1
    _probed_methods: ClassVar[tuple[tuple[str, Any], ...]]
    _probed_settings: tuple[tuple[str, Any], ...] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_original" in vars(cls):
            names = (name for name in _METHOD_NAMES if hasattr(cls._original, name))
            cls._probed_methods = tuple((name, getattr(cls._original, name)) for name in names)

    @staticmethod
    def compute(x: Tensor, *rest: Any) -> Tensor:
        """Takes the inputs, the weight and epsilon."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = getattr(self, "weight", None)
        if reason := self._why_stock(args, kwargs, weight):
            record_fallback(reason)
            return self._original.forward(self, *args, **kwargs)
        return self.compute(*args, *kwargs.values(), weight, epsilon_of(self))

    def is_replaced(self) -> bool:
        """Whether its code or its settings are no longer those that were probed."""
        return (
            "_norm" in self.__dict__
            or any(getattr(self._original, name) is not method for name, method in self._probed_methods)
            or any(getattr(self, name, None) != value for name, value in self._probed_settings)
        )

    def _why_stock(self, args: tuple[Any, ...], kwargs: dict[str, Any], weight: Tensor | None) -> str | None:
        inputs = (*args, *kwargs.values())
        if len(inputs) != self.inputs or len(kwargs) > 1 or not all(isinstance(t, Tensor) for t in inputs):
            return "the norm was given other arguments than it was probed with"
        if self.is_replaced():
            return "a method or a setting of the norm has been replaced"
        if weight is None:
            return None
        if not is_plain(weight):
            return f"the norm's weight is a {type(weight).__name__}"
        # The classes disagree on the result's dtype then.
        if weight.dtype != inputs[0].dtype:
            return "the norm's weight has another dtype than its input"
        return None if weight.shape == inputs[0].shape[-1:] else "the norm's weight is not as wide as its input"


@pickled_as("PlainNorm")
class PlainNorm(AcceleratedNorm):
    @staticmethod
    def compute(x: Tensor, *rest: Any) -> Tensor:
        return rms_norm(x, *rest)


@pickled_as("OffsetNorm")
class OffsetNorm(AcceleratedNorm):
    @staticmethod
    def compute(x: Tensor, *rest: Any) -> Tensor:
        return rms_norm(x, *rest, weight_offset=1.0)


@pickled_as("SiluGatedNorm")
class SiluGatedNorm(AcceleratedNorm):
    inputs = 2

    @staticmethod
    def compute(x: Tensor, *rest: Any) -> Tensor:
        return gated_rms_norm(x, *rest)


@pickled_as("SigmoidGatedNorm")
class SigmoidGatedNorm(AcceleratedNorm):
    inputs = 2

    @staticmethod
    def compute(x: Tensor, *rest: Any) -> Tensor:
        return gated_rms_norm(x, *rest, activation="sigmoid")


def swap_norms(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, AcceleratedNorm) and module.is_replaced():
            change_class(module, module._original)
        if not isinstance(module, AcceleratedNorm) and _may_be_norm(module) and (formula := _formula_of(module)):
            module.__dict__["_probed_settings"] = _settings_of(module)
            extend_class(module, formula)
            for weight in module.parameters():
                align(weight)


def _settings_of(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    """The attributes that may choose its formula. Epsilon and the weight are read at each call."""
    owners = (module, *(kind for kind in type(module).__mro__ if kind not in nn.Module.__mro__))
    names = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    values = ((name, getattr(module, name)) for name in sorted(names - {"training", "weight", *_EPSILON_NAMES}))
    return tuple((name, value) for name, value in values if isinstance(value, int | float | str | tuple | None))


def epsilon_of(module: Any) -> Any:
    state = module.__dict__
    for name in _EPSILON_NAMES:
        if name in state:
            return state[name]
    return None


def _width_of(module: Any) -> int:
    """0 for a norm over several dimensions."""
    weight = getattr(module, "weight", None)
    shape = getattr(module, "normalized_shape", (_WEIGHTLESS_WIDTH,)) if weight is None else weight.shape
    return shape[0] if isinstance(shape, tuple) and len(shape) == 1 else 0


def _may_be_norm(module: nn.Module) -> bool:
    parameters = dict(module.named_parameters(recurse=False))
    weight = parameters.pop("weight", None)
    if parameters or module._modules or module._buffers or not isinstance(epsilon_of(module), float):
        return False
    if weight is not getattr(module, "weight", None):
        return False
    if not 1 < _width_of(module) <= _MAX_WIDTH:
        return False
    for name in _METHOD_NAMES:
        wrappers = [*wrapped_functions(getattr(type(module), name, None))][:-1]
        if not all(map(is_stock_code, wrappers)):
            return False
    return all(
        function.__module__.startswith(("transformers.", "torch.nn."))
        or function.__name__ in ("extra_repr", "reset_parameters")
        or (not function.__closure__ and _ARITHMETIC.issuperset(names_in(function)))
        for function in methods_of(type(module))
    )


def _formula_of(module: nn.Module) -> type[AcceleratedNorm] | None:
    """Which of our formulas the layer computes, if any."""
    arguments = list(inspect.signature(type(module).forward).parameters)[1:]
    gated = arguments[1:] == ["gate"]
    for formula in (SiluGatedNorm, SigmoidGatedNorm) if gated else (PlainNorm, OffsetNorm):
        if all(_agrees(module, formula, rank) for rank in (3, 4)):
            return formula
    return None


def _agrees(module: nn.Module, formula: type[AcceleratedNorm], rank: int) -> bool:
    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float32, device="cpu")

    def theirs(dtype: torch.dtype) -> Any:
        probe = copy.copy(module)
        if weight is not None:
            probe._parameters = {**module._parameters, "weight": nn.Parameter(weight.to(dtype), requires_grad=False)}
        arguments = [tensor.to(dtype) for tensor in inputs]
        try:
            return type(module).forward(probe, *arguments)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return None  # The layer's own code needs what only a real call has.

    generator = torch.Generator().manual_seed(0)
    epsilon = epsilon_of(module)
    width = _width_of(module)
    weight = None if module._parameters.get("weight") is None else random(width)
    # The second row is small enough for epsilon to matter, the third has a mean, and the fourth an outlier.
    x = random(4, width)
    x[1] *= max(epsilon, 1e-12) ** 0.5
    x[2] += 3
    x[3, 0] = 1e4
    x = x.view(*[1] * (rank - 2), 4, width)
    gate = random(*x.shape)
    inputs = (x, gate)[: formula.inputs]
    wide = theirs(torch.float32)
    narrow = theirs(torch.bfloat16)
    if not isinstance(wide, Tensor) or not isinstance(narrow, Tensor):
        return False
    if wide.shape != x.shape or narrow.dtype != torch.bfloat16:
        return False
    expected = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    if weight is not None:
        expected *= weight + (formula is OffsetNorm)
    if formula.inputs == 2:
        expected *= gate.sigmoid() * (gate if formula is SiluGatedNorm else 1)
    return torch.allclose(wide, expected, 1e-4, 1e-5)
