"""Watches a pass as it runs, and notes each call that computes something, with where its tensors come from."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.replay.launch_list import allocation_at, allocation_sizes, lend_nothing
from vllm_rocm._runtime import torch_internals

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(eq=False)
class Intermediate:
    """Memory that the pass allocates. It is in use from call `first` to call `last`."""

    nbytes: int
    first: int
    last: float
    offset: int = 0


class IntermediateView(NamedTuple):
    memory: Intermediate
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # The offset, the shape and the strides.


class InputNumber(NamedTuple):
    """Stands for one of the tensors that each run brings with it."""

    number: int


class TracedCall(NamedTuple):
    """A tensor among its arguments is a weight. The others have been replaced by one of the two classes above."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[IntermediateView]
    allocations: list[Intermediate | None] | None  # For an op of ours: in its order, and None if the size may change.

    @property
    def takes_inputs(self) -> bool:
        return any(isinstance(each, InputNumber) for each in (*self.args, *self.kwargs.values()))


class Tracer(torch_internals.TorchDispatchMode):
    """`can_replay` is False if the pass read values on the host, or used an input other than as a whole argument."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[TracedCall] = []
        self.intermediates: list[Intermediate] = []
        self.can_replay = True
        self._device = inputs[0].device
        self._numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        self._input_storages = {tensor.untyped_storage() for tensor in inputs}
        self._by_storage: weakref.WeakKeyDictionary[Any, Intermediate] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ours = op.namespace == "_vllm_rocm"
        if is_ours:
            lend_nothing()
        result = op(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
        if is_ours:
            self._add_ours(op, args, results)
        elif not all(isinstance(each, Tensor) for each in results):
            self.can_replay = False
        elif torch_internals.writes_an_argument(op):
            self._add(op, args, kwargs, [])
        elif results and not results[0].is_meta and not _is_view(results[0], args):
            self.can_replay &= results[0].device == self._device and _READS_VALUES.isdisjoint(op.tags)
            if op.overloadpacket in _ALLOCATIONS:
                self._allocated(result)
            else:
                self._add(op, args, kwargs, results)
        return result

    def described(self, value: Any, is_whole_argument: bool = True) -> Any:
        if isinstance(value, list | tuple):
            return [self.described(each, False) for each in value]
        if not isinstance(value, Tensor):
            return value
        if is_whole_argument and id(value) in self._numbers:
            return InputNumber(self._numbers[id(value)])
        storage = value.untyped_storage()
        if memory := self._by_storage.get(storage):
            memory.last = len(self.calls)
            layout = int(value.storage_offset()), tuple(value.shape), value.stride()
            return IntermediateView(memory, value.dtype, layout)
        self.can_replay &= storage not in self._input_storages
        return value

    def _add(self, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        for result in results:
            self._allocated(result)
        named = {name: self.described(value) for name, value in kwargs.items()}
        self.calls.append(TracedCall(op, list(map(self.described, args)), named, self.described(results), None))

    def _add_ours(self, op: Any, args: Any, results: list[Tensor]) -> None:
        sizes = allocation_sizes()
        index = len(self.calls)
        self._add(op, args, {}, results)
        call = self.calls[index]
        known = {
            allocation_at(result.data_ptr()): view.memory for result, view in zip(results, call.results, strict=True)
        }
        if not call.takes_inputs:
            scratch = {
                number: Intermediate(size, index, index) for number, size in enumerate(sizes) if number not in known
            }
            self.intermediates += scratch.values()
            known |= scratch
        self.calls[index] = call._replace(allocations=[known.get(number) for number in range(len(sizes))])

    def _allocated(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.intermediates.append(Intermediate(storage.nbytes(), len(self.calls), len(self.calls)))
        self._by_storage[storage] = self.intermediates[-1]


def _is_view(result: Tensor, args: Sequence[Any]) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and torch_internals.shares_memory(result, args[0])
