"""Arguments that share memory. The test is the one that the raw ops use: exact, and cheap whatever the sizes."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.eligibility import is_plain
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.errors import ArgumentError


def have_addresses(arguments: Sequence[Any]) -> bool:
    """Whether the functions below can look at these tensors. Those that reach a kernel always pass."""
    tensors = (a for a in arguments if isinstance(a, Tensor))
    return not torch_internals.is_in_a_transform() and all(
        is_plain(t) and t.layout is torch.strided and not t.is_nested and not t.is_meta for t in tensors
    )


def _layout(tensor: Tensor) -> tuple[int, int, Sequence[int], Sequence[int]]:
    return tensor.data_ptr(), tensor.element_size(), tensor.shape, tensor.stride()


def overlap(a: Tensor, b: Tensor) -> bool:
    """By address, because two storages may hold the same memory, as after `from_dlpack`."""
    return a.device == b.device and _plan.overlap(_layout(a), _layout(b))


def separate_inputs(arguments: Sequence[Any], output_positions: Sequence[int]) -> list[Any]:
    """Copies each input that an output overlaps, so that the op reads the values from before the call."""
    separated = list(arguments)
    for position, argument in enumerate(arguments):
        if isinstance(argument, Tensor) and position not in output_positions:
            for output in output_positions:
                if overlap(separated[position], arguments[output]):
                    separated[position] = argument.clone()
    return separated


def require_writable(op: str, outputs: Mapping[str, Tensor]) -> None:
    for name, tensor in outputs.items():
        if _plan.overlaps_itself(_layout(tensor)):
            raise ArgumentError(
                f"{op}: {name} has elements that overlap each other; expected a tensor that can be written"
            )
    for first, second in combinations(outputs, 2):
        if overlap(outputs[first], outputs[second]):
            raise ArgumentError(f"{op}: {second} overlaps {first}; expected memory of its own")
