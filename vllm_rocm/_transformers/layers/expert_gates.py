"""Finds which of `moe`'s activations a module of experts computes, by running its gate on known values."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._ops.moe.reference import ACTIVATIONS, gated
from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime import torch_internals


@pickled_as("ExpertActivation")
class ExpertActivation(NamedTuple):
    activation: int
    interleaved: bool


def gate_of(module: Any, width: int) -> ExpertActivation | None:
    """None if `moe` has no such activation, or if calling it does more than compute."""
    parts = list(module.act_fn.modules()) if isinstance(getattr(module, "act_fn", None), torch.nn.Module) else []
    if any(part._parameters or part._buffers or any(torch_internals.hook_tables(part)) for part in parts):
        return None
    probe, results = _probe(width)
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            values = module._apply_gate(probe.clone())
    except Exception:  # It may need anything that only a real call has.
        return None
    fitting = (gate for gate, expected in results.items() if values.shape == expected.shape)
    return next((gate for gate in fitting if torch.allclose(values, results[gate], rtol=1e-4, atol=1e-4)), None)


def gate_settings(module: Any) -> tuple[Any, ...]:
    """A gate that has been probed needs no second probe until this changes."""
    activation = getattr(module, "act_fn", None)
    state = getattr(activation, "__dict__", {})
    hooks = sum(map(len, torch_internals.hook_tables(activation))) if isinstance(activation, torch.nn.Module) else 0
    numbers = (value for value in (*vars(module).values(), *state.values()) if isinstance(value, int | float | str))
    code = getattr(module._apply_gate, "__func__", module._apply_gate), type(activation), state.get("forward")
    return *map(id, code), id(activation), hooks, *numbers


@functools.lru_cache(maxsize=8)
def _probe(width: int) -> tuple[Tensor, dict[ExpertActivation, Tensor]]:
    """The rows' sizes reach far enough to meet any clamp."""
    sizes = torch.tensor([[3.0], [12.0], [3e4]], dtype=torch.float32, device="cpu").repeat(max(1, 64 // width), 1)
    angles = torch.arange(sizes.numel() * 2 * width, dtype=torch.float32, device="cpu")
    probe = sizes * (2.4 * angles).sin().view(len(sizes), -1)
    gates = itertools.starmap(ExpertActivation, itertools.product(ACTIVATIONS.values(), (False, True)))
    return probe, {gate: gated(probe, *gate) for gate in gates}
