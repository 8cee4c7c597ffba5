"""A traced pass, ready to run again. Its intermediates lie in an arena, where those that are done with make room."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.replay.launch_list import LaunchList, lend, lend_nothing
from vllm_rocm._decode.replay.tracing import InputNumber, Intermediate, IntermediateView, TracedCall, Tracer

_ALIGNMENT = 512  # That of torch's allocator. The BLAS may choose another kernel for less, and round in another way.
_ALL = slice(None)
_aten = torch.ops.aten
_PRODUCTS = {_aten.mm, _aten.addmm, _aten.linear}  # They can write their result in place.


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    inputs: list[tuple[int, int]]  # The position among `args` of each of the run's inputs, and its number.
    offsets: Any  # For an op of ours, a C array with the offset of each allocation, or -1 to leave it to torch.

    @property
    def is_fixed(self) -> bool:
        return self.offsets is not None and not self.inputs

    def make(self, base: int, inputs: Sequence[Tensor]) -> None:
        args = self.args.copy()
        for position, number in self.inputs:
            args[position] = inputs[number]
        if self.offsets is not None:
            lend(base, self.offsets, len(self.offsets))
        self.function(*args)


class _Segment:
    """Adjacent calls of our ops that take none of the inputs. Their launches hold while the arena stays where it is."""

    def __init__(self, calls: list[_Call], device: torch.device) -> None:
        self._calls = calls
        self._device = device
        self._base = 0
        self._launches: LaunchList | None = None

    def start(self, base: int) -> None:
        if self._launches is None or base != self._base:
            self._launches = LaunchList(self._device, lambda: [call.make(base, ()) for call in self._calls])
            self._base = base
        self._launches.start()


class TracedPass:
    def __init__(self, tracer: Tracer, results: list[IntermediateView], arena: torch.UntypedStorage) -> None:
        """The arena may be shared with other passes, and may be moved or emptied between runs."""
        for result in results:
            result.memory.last = math.inf
        self._arena = arena
        self._nbytes = _place(tracer.intermediates)
        self._views: dict[IntermediateView, Tensor] = {}
        self.make_room()
        self._parts: list[_Call | _Segment] = []
        for is_fixed, group in itertools.groupby(map(self._bound, tracer.calls), lambda call: call.is_fixed):
            calls = list(group)
            self._parts += [_Segment(calls, arena.device)] if is_fixed else calls
        self.results: Sequence[Tensor] = self._tensor_of(results)
        self.has_only_our_ops = all(call.allocations is not None for call in tracer.calls)

    def make_room(self) -> None:
        if self._arena.nbytes() < self._nbytes:
            self._arena.resize_(0)  # Its contents are of no use, and need not be held twice.
            self._arena.resize_(self._nbytes)

    def first_part_to_read(self, numbers: Container[int]) -> int:
        """The first to take an input with one of these numbers. It is 0 if none does."""
        calls = ((index, part) for index, part in enumerate(self._parts) if isinstance(part, _Call))
        return next((index for index, call in calls if any(number in numbers for _, number in call.inputs)), 0)

    def run(self, inputs: Sequence[Tensor], parts: slice = _ALL) -> Sequence[Tensor]:
        """The results hold until the arena is next used."""
        self.make_room()
        base = self._arena.data_ptr()
        try:
            for part in self._parts[parts]:
                if isinstance(part, _Segment):
                    part.start(base)
                else:
                    part.make(base, inputs)
        finally:
            lend_nothing()
        return self.results

    def _bound(self, call: TracedCall) -> _Call:
        args = [self._tensor_of(each) for each in (*call.args, *call.kwargs.values())]
        inputs = [(position, each.number) for position, each in enumerate(args) if isinstance(each, InputNumber)]
        if call.allocations is None:
            results = [self._tensor_of(each) for each in call.results]
            return _Call(functools.partial(_call_torch, call.op, list(call.kwargs), results), args, inputs, None)
        offsets = [-1 if memory is None else memory.offset for memory in call.allocations]
        return _Call(call.op, args, inputs, (ctypes.c_int64 * len(offsets))(*offsets))

    def _tensor_of(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._tensor_of, value))
        if not isinstance(value, IntermediateView):
            return value
        if value not in self._views:
            offset, shape, strides = value.layout
            offset += value.memory.offset // value.dtype.itemsize
            empty = torch.empty(0, dtype=value.dtype, device=self._arena.device)
            self._views[value] = empty.set_(self._arena, offset, shape, strides)
        return self._views[value]


def _call_torch(op: Any, names: list[str], results: list[Tensor], *values: Any) -> None:
    """The last values are the keywords with these names."""
    positional = len(values) - len(names)
    args, kwargs = values[:positional], dict(zip(names, values[positional:], strict=True))
    if results and op.overloadpacket in _PRODUCTS:
        op.overloadpacket.out(*args, **kwargs, out=results[0])
        return
    made = op(*args, **kwargs)
    for result, each in zip(results, [made] if isinstance(made, Tensor) else made or (), strict=False):
        result.copy_(each)


def _place(intermediates: Sequence[Intermediate]) -> int:
    """Gives each the lowest offset that is free for its whole life. Returns the bytes that they need together."""
    live: list[Intermediate] = []
    total = 0
    for memory in intermediates:
        live = sorted((other for other in live if other.last >= memory.first), key=lambda other: other.offset)
        for other in live:
            if memory.offset + memory.nbytes > other.offset:
                # One of no bytes may lie within another's memory.
                memory.offset = max(memory.offset, -(-(other.offset + other.nbytes) // _ALIGNMENT) * _ALIGNMENT)
        live.append(memory)
        total = max(total, memory.offset + memory.nbytes)
    return total
