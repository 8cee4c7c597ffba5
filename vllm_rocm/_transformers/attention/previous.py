"""Finds the attention function that a layer called before ours, and what that function computes."""

import copy
import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._pickles import pickled_as
from vllm_rocm._transformers.layers.stock_code import methods_of, module_of, names_in

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


@pickled_as("EagerFormula")
@dataclass(frozen=True)
class EagerFormula:
    """What a model's own eager function adds to `softmax(scale * q k + mask) v`."""

    applies_softcap: bool
    applies_sinks: bool


@pickled_as("CallSite")
@dataclass(frozen=True)
class CallSite:
    """Where a layer looks its attention function up. It holds names, so that a later override is seen."""

    module_name: str
    eager_name: str | None
    eager_formula: EagerFormula | None  # None if our kernel can't stand in for that function.

    def function(self, implementation: str) -> Callable[..., Any]:
        namespace = sys.modules[self.module_name].__dict__
        return namespace[_INTERFACE].get_interface(implementation, namespace.get(self.eager_name or ""))

    def is_stock_eager(self, function: Any) -> bool:
        return module_of(function) == self.module_name


def interface_caller(kind: type) -> types.FunctionType | None:
    """The method through which a layer class uses transformers' AttentionInterface."""
    return next((method for method in methods_of(kind) if _INTERFACE in names_in(method)), None)


def call_site_of(layer: nn.Module, implementation: str) -> CallSite:
    caller = interface_caller(type(layer))
    if caller is None or not hasattr(sys.modules.get(module_of(caller)), _INTERFACE):
        return CallSite("transformers.modeling_utils", None, None)
    module_name = module_of(caller)
    # Each model passes its own eager function as the default of its look-up.
    names = [name for name in names_in(caller) if name.endswith("eager_attention_forward")]
    if len(names) != 1:
        return CallSite(module_name, None, None)
    site = CallSite(module_name, names[0], None)
    function = getattr(sys.modules[module_name], names[0], None)
    # A layer that takes `output_attentions` itself may not pass it on, and we would then withhold the weights.
    if (
        implementation != "eager"
        or not site.is_stock_eager(function)
        or "output_attentions" in inspect.signature(caller).parameters
    ):
        return site
    return CallSite(module_name, names[0], _probe(layer, function))


def _probe(layer: nn.Module, function: Any) -> EagerFormula | None:
    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float32, device="cpu")

    generator = torch.Generator().manual_seed(0)
    group = 2 if hasattr(layer, "num_key_value_groups") else 1
    q = random(1, 2 * group, 3, 8)
    k = random(1, 2, 4, 8)
    v = random(1, 2, 4, 8)
    mask = random(1, 1, 3, 4)
    sinks = random(2 * group)
    scale = 0.7
    softcap = 0.5
    probe = copy.copy(layer)
    probe.__dict__.update(training=False, num_key_value_groups=group)
    if getattr(layer, "sinks", None) is not None:
        probe.__dict__["sinks"] = sinks
    try:
        theirs = function(probe, q, k, v, mask, scaling=scale, dropout=0.0, softcap=softcap)[0]
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):  # Only their code has run.
        return None

    scores = q @ k.repeat_interleave(group, 1).mT * scale
    for applies_softcap in (False, True):
        weights = ((softcap * torch.tanh(scores / softcap) if applies_softcap else scores) + mask).exp()
        for applies_sinks in (False, True):
            total = weights.sum(-1, keepdim=True) + applies_sinks * sinks.exp()[:, None, None]
            ours = (weights / total @ v.repeat_interleave(group, 1)).transpose(1, 2)
            if theirs.shape == ours.shape and torch.allclose(theirs.float(), ours, 1e-3, 1e-3):
                return EagerFormula(applies_softcap, applies_sinks)
    return None
