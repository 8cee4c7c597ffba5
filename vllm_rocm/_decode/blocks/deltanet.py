"""The first half of a layer with Gated DeltaNet, up to its output projection.

norm + q, k, v, z, b, a | convolution + gates + delta rule + gated norm

In a prompt the convolution is a launch of its own. With many tokens so is the norm, which the chunked kernels lack.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.projection import Norm, Projections, Residual, has_many_tokens
from vllm_rocm._ops.deltanet.recurrence import Recurrence, StepInputs
from vllm_rocm._ops.deltanet.step import DELTA_STEP
from vllm_rocm._ops.norm import NORM
from vllm_rocm._runtime.errors import UnsupportedError

_SILU_GATE = 0
_SIGMOID_GATE = 1


class DeltaNet(NamedTuple):
    projections: Projections
    recurrence: Recurrence
    norm: Norm
    window: None = None

    @property
    def split_norm(self) -> Norm | None:
        return self.projections.split_norm

    @property
    def widths(self) -> list[int]:
        """Those of its projections."""
        return [one.weight.m for launch in self.projections.launches for one in launch.linears]

    @property
    def has_biases(self) -> bool:
        return any(one.bias is not None for launch in self.projections.launches for one in launch.linears)

    def state_shapes(self, sequences: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The convolution's and the rule's, as transformers has them."""
        rule = self.recurrence
        return (sequences, *rule.conv_weight.shape), (sequences, len(rule.a_log), rule.key_size, rule.value_size)

    def token_bytes(self) -> int:
        return 7 * sum(self.widths)  # The projections, their convolution, the chunks' records and the result.

    def __call__(self, stream: Residual, cache: Any, batch: Batch) -> Tensor:
        *states, log = cache
        projected = self.projections.apart(stream)
        if log is not None:
            torch.cat(projected, 1, out=log)
        if batch.trial_inputs is not None:
            inputs = self.recurrence.step_inputs(projected)
            batch.trial_inputs.append(inputs)
            return self._trial(inputs, states, batch).flatten(1)
        sequences = projected, states, batch.starts, batch.sequences
        if has_many_tokens(stream.x):
            out, z = self.recurrence(*sequences, None)
            gate = _SIGMOID_GATE if self.recurrence.has_sigmoid_gate else _SILU_GATE
            out, _ = NORM(out.view(z.shape), z, *self.norm, gate, False)
        else:
            out, _ = self.recurrence(*sequences, self.norm[:2], batch.counters if batch.is_step else None)
        return out.flatten(1)

    def _trial(self, inputs: StepInputs, states: Sequence[Tensor], batch: Batch) -> Tensor:
        rest = batch.starts, batch.sequences, self.norm[:2], batch.counters
        arguments = self.recurrence.step_arguments(inputs, states, *rest, is_trial=True)
        if reason := DELTA_STEP.why_not(*arguments):
            raise UnsupportedError(reason)
        return DELTA_STEP(*arguments)
