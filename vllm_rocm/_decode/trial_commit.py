"""Advances the recurrent states by the tokens that a trial has accepted. Each state is then written once a pass."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.cache.recurrent import RecurrentCache, StateCache
from vllm_rocm._decode.replay.repeated_pass import RepeatedPass
from vllm_rocm._decode.replay.replayer import QueuedPass
from vllm_rocm._decode.workspace import Workspace
from vllm_rocm._ops.deltanet.recurrence import StepInputs
from vllm_rocm._ops.deltanet.step import DELTA_STEP
from vllm_rocm._ops.hyper.dilated_conv import ADVANCE_CONV


class TrialCommit:
    """To the kernel, a sequence's rejected tokens are one more sequence, which it skips because that has no slot."""

    def __init__(self, workspace: Workspace, cache: ModelCache, width: int, results: Sequence[Tensor]) -> None:
        """`results` are those of a `BoundStep`."""
        self._workspace = workspace
        self._layers = _in_order_of_use(cache)
        self._results = results
        self._address = workspace.steps.address
        _, _, *inputs = results
        self._inputs = inputs
        halves = torch.arange(2 * cache.sequences + 1, dtype=torch.int32, device="cpu")
        counts = torch.arange(width + 1, dtype=torch.int32, device="cpu")[:, None]
        all_starts = halves // 2 * width + halves % 2 * counts
        self._starts_by_count = all_starts.to(cache.device, non_blocking=True)
        self._starts = workspace.kept("commit starts", len(halves))
        slots = torch.where(halves % 2 == 0, halves // 2, -1)[:-1]
        self._slots = workspace.kept("commit slots", len(slots)).copy_(slots, non_blocking=True)
        states = (state for layer in self._layers for state in layer.states)
        tensors = [self._starts, self._slots, workspace.counters, *inputs, *states]
        self.repeated = RepeatedPass(workspace.commits, (cache.sequences, width), tensors)

    def reads(self, results: Sequence[Tensor]) -> bool:
        return results is self._results and self._address == self._workspace.steps.address

    def start(self, count: Tensor) -> QueuedPass:
        torch.index_select(self._starts_by_count, 0, count, out=self._starts[None])
        return self.repeated.start(self._advance)

    def _advance(self) -> list[Tensor]:
        """Only the states matter. A pass needs a result, so it returns the last of Gated DeltaNet's."""
        inputs = iter(self._inputs)
        for layer in self._layers:
            if isinstance(layer, RecurrentCache):
                own = StepInputs(*itertools.islice(inputs, len(StepInputs._fields)))
                rest = self._starts, self._slots, None, self._workspace.counters
                result = DELTA_STEP(*layer.recurrence.step_arguments(own, layer.states, *rest))
            else:
                ADVANCE_CONV(next(inputs), layer.states[0], self._starts, self._slots)
        return [result]


def _in_order_of_use(cache: ModelCache) -> list[StateCache]:
    """An n-gram layer comes before its mixer."""
    mixers = (layer for layer in cache.recurrent if isinstance(layer, RecurrentCache))
    return [each for layer in mixers for each in (layer.ngrams, layer) if each is not None]
