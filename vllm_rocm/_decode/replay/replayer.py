"""Keeps the traces of one kind of pass, and the lists of launches that were last recorded from them."""

import functools
import warnings
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.replay.graph_check import are_graphs_wanted, can_trust_graphs
from vllm_rocm._decode.replay.launch_list import LaunchList
from vllm_rocm._decode.replay.traced_pass import TracedPass
from vllm_rocm._decode.replay.tracing import Tracer
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.cards import card_of
from vllm_rocm._runtime.trace import Route, withheld

_KEPT_TRACES = 96
_KEPT_ARENA_BYTES = 12 << 20
_KEPT_LISTS = 16  # A call with drafts has steps of several widths, and each may still be running when it is replaced.
_STARTS_BEFORE_A_GRAPH = 4  # Making one takes as long as a few steps save.

PassFunction = Callable[[], Sequence[Tensor]]


class QueuedPass(NamedTuple):
    """A pass's results, and its calls. Nobody has recorded those yet, since a step may go unused."""

    results: Sequence[Tensor]
    calls: list[Route]


def run_eagerly(function: PassFunction) -> QueuedPass:
    with withheld() as calls:
        return QueuedPass(function(), calls)


class RecordedPass:
    """A traced pass at fixed addresses."""

    def __init__(self, launches: LaunchList, queued: QueuedPass, early: LaunchList | None = None) -> None:
        """`early` comes before `launches`."""
        self._early = early
        self._launches = launches
        self._queued = queued
        self._starts = 0

    def start_early(self) -> None:
        if self._early is not None:
            self._early.start()

    def start(self) -> QueuedPass:
        self._launches.start()
        self._starts += 1
        return self._queued

    def make_graph_if_due(self) -> None:
        """It is best called while the card is busy."""
        result = self._queued.results[0]
        if self._starts != _STARTS_BEFORE_A_GRAPH or self._launches.is_graph or not are_graphs_wanted():
            return
        if can_trust_graphs(card_of(result), result.device):
            try:
                for launches in filter(None, (self._early, self._launches)):
                    launches.make_graph()
            except RuntimeError as error:
                warnings.warn(f"vllm_rocm launches a step's kernels one by one: {error}", stacklevel=1)


class Replayer:
    """A key stands for a function, and for all that is fixed about its inputs. Their sizes may otherwise change."""

    def __init__(self, device: torch.device, *, traces_at_once: bool) -> None:
        """Tracing more than doubles the host's time, so a pass that may not come again can wait for that."""
        self._device = device
        self._traces_at_once = traces_at_once
        self._seen: set[Hashable] = set()
        self._arena = torch.UntypedStorage(0, device=device)
        self._traces: dict[Hashable, tuple[TracedPass | None, list[Route]]] = {}  # None can't be replayed.
        self._recorded: dict[Hashable, RecordedPass] = {}

    @property
    def address(self) -> int:
        """That of the arena, which moves when a pass needs a larger one."""
        return self._arena.data_ptr()

    def run(self, key: Hashable, function: PassFunction, inputs: Sequence[Tensor]) -> QueuedPass:
        """`function` may read only `inputs` and the weights. Its results hold until this replayer's next run."""
        if torch_internals.count_dispatch_modes():
            return run_eagerly(function)  # The mode should see the pass as it is written.
        if key not in self._traces:
            is_repeated = self._traces_at_once or key in self._seen
            self._seen.add(key)
            return self._trace(key, function, inputs) if is_repeated else run_eagerly(function)
        traced, calls = self._traces[key]
        return QueuedPass(traced.run(inputs), calls) if traced else run_eagerly(function)

    def recorded(self, key: Hashable, inputs: Sequence[Tensor], late: Container[int] = ()) -> RecordedPass | None:
        """There is none before the pass has run, or if torch has a part in it. It holds while `address` does.

        The launches before the first that reads an input with a `late` number get a list of their own.
        """
        traced, calls = self._traces.get(key, (None, []))
        if traced is None or not traced.has_only_our_ops or torch_internals.count_dispatch_modes():
            return None
        traced.make_room()
        addresses = (self.address, *map(Tensor.data_ptr, inputs))
        place = key, addresses, tuple(map(Tensor.size, inputs)), tuple(map(Tensor.stride, inputs)), are_graphs_wanted()
        recorded = self._recorded.pop(place, None)
        if recorded is None:
            cut = traced.first_part_to_read(late)
            early = LaunchList(self._device, functools.partial(traced.run, inputs, slice(cut))) if cut else None
            launches = LaunchList(self._device, functools.partial(traced.run, inputs, slice(cut, None)))
            recorded = RecordedPass(launches, QueuedPass(traced.results, calls), early)
        self._recorded = dict([*self._recorded.items(), (place, recorded)][-_KEPT_LISTS:])
        return recorded

    def release_memory(self) -> None:
        """A small arena stays, and with it the launches that were recorded for its address."""
        if self._arena.nbytes() > _KEPT_ARENA_BYTES:
            self._arena.resize_(0)

    def _trace(self, key: Hashable, function: PassFunction, inputs: Sequence[Tensor]) -> QueuedPass:
        with Tracer(inputs) as tracer:
            queued = run_eagerly(function)
        results = tracer.described(queued.results)
        traced = TracedPass(tracer, results, self._arena) if tracer.can_replay else None
        self._traces = dict([*self._traces.items(), (key, (traced, queued.calls))][-_KEPT_TRACES:])
        return queued
