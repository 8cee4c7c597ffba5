"""A copy of a layer for vLLM's own kernel, for the calls that set a parameter which is new to us.

The layer itself can't serve them, because its weights are in our layout, and a captured graph may be reading those.
"""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from vllm.config import get_current_vllm_config, set_current_vllm_config

from vllm_rocm._vllm import report
from vllm_rocm._vllm.hooks import HookChangedError
from vllm_rocm._vllm.policy import VARIABLE


class VllmsCopy:
    """It takes no memory until a call needs it."""

    def __init__(self, feature: str, layer: nn.Module, hand_over: Callable[[nn.Module], Any]) -> None:
        """`hand_over` gets the copy, brings it into vLLM's layout, and returns the object that computes with it."""
        self._feature = feature
        self._original = layer
        self._hand_over = hand_over
        self._config = get_current_vllm_config()

    def get(self) -> tuple[Any, nn.Module]:
        """What `hand_over` returned, and the copy."""
        _make_now(self)
        return self.made

    @functools.cached_property
    def made(self) -> tuple[Any, nn.Module]:
        line = f"vllm_rocm keeps a second copy of the weights of {self._feature} layers that vLLM must also compute."
        report.say_once(logging.WARNING, line)
        layer = copy.copy(self._original)
        layer._parameters = {name: _cloned(parameter) for name, parameter in layer._parameters.items()}
        layer._buffers = dict(layer._buffers)
        layer._modules = dict(layer._modules)
        with set_current_vllm_config(self._config):
            return self._hand_over(layer), layer


@torch.compiler.assume_constant_result  # torch.compile then runs it, where it could not trace it.
def _make_now(waiting: VllmsCopy) -> bool:
    return bool(waiting.made)


def _cloned(parameter: Any) -> nn.Parameter | None:
    if parameter is None:
        return None
    clone = nn.Parameter(parameter.data.clone(), requires_grad=False)
    vars(clone).update(vars(parameter))
    return clone


def refuse(feature: str) -> NoReturn:
    """For a call that needs vLLM's kernel where there is none. The log has named the parameter."""
    raise HookChangedError(
        f"vllm_rocm can't compute a call of {feature} with a parameter that is new to it, and vLLM has no kernel for "
        f"the layer as it is loaded. Set {VARIABLE} to a list of features without {feature}."
    )


def refusal(feature: str) -> Callable[..., NoReturn]:
    """The fallback of a method whose layer vLLM could never compute."""
    return lambda *_, **__: refuse(feature)
