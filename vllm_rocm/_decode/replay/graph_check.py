"""Whether graphs can be trusted on a card. On some cards and releases of ROCm they replay wrongly, without raising."""

import functools
import os
import warnings

import torch

from vllm_rocm._decode.replay.launch_list import LaunchList
from vllm_rocm._ops.core.raw import PRIVATE
from vllm_rocm._runtime.cards import Card

_NODES = 400
_REPLAYS = 3
_WIDTH = 64


def are_graphs_wanted() -> bool:
    return os.environ.get("VLLM_ROCM_GRAPHS", "").strip() != "0"


@functools.cache
def can_trust_graphs(card: Card, device: torch.device) -> bool:
    """It checks once a process, and warns if they fail."""
    if fault := graph_fault(device):
        warnings.warn(f"vllm_rocm launches kernels one by one on {card.name}, because {fault}", stacklevel=1)
    return fault is None


def graph_fault(device: torch.device) -> str | None:
    """Compares a graph's replays with plain launches of the same list, over changing inputs.

    Each node adds to a running sum, with a weight of its own. So one that is skipped, repeated, early or given
    another's arguments changes the result.
    """
    count = _NODES + 2 * _REPLAYS
    values = (
        torch.arange(count * _WIDTH, dtype=torch.float32, device="cpu").square().sin().view(count, _WIDTH).to(device)
    )
    weights = values[:_NODES].unbind()
    inputs = values[_NODES:].view(_REPLAYS, 2, 1, _WIDTH)
    state = torch.empty_like(inputs[0])
    x, running_sum = state

    def chain() -> None:
        for weight in weights:
            PRIVATE.add_norm.default(x, running_sum, weight, 1e-6, 0.0)

    def results() -> torch.Tensor:
        states = []
        for each in inputs:
            state.copy_(each)
            launches.start()
            states.append(state.clone())
        return torch.stack(states).cpu()

    launches = LaunchList(state.device, chain)
    expected = results()
    try:
        launches.make_graph()
        replayed = results()
    except RuntimeError as error:
        return f"a graph failed: {error}"
    return None if torch.equal(replayed, expected) else "a graph gave other results than its launches do"
