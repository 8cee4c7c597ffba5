"""The convolution and the delta rule together, which are all that lies between Gated DeltaNet's projections."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from vllm_rocm._ops.core.definition import Arguments
from vllm_rocm._ops.deltanet.causal_conv import CAUSAL_CONV
from vllm_rocm._ops.deltanet.delta_rule import DELTA_RULE, NO_NORM
from vllm_rocm._ops.deltanet.drafts import DELTA_DRAFTS
from vllm_rocm._ops.deltanet.step import DELTA_STEP


class StepInputs(NamedTuple):
    """Views of a layer's projections, by key head."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    z: Tensor


class Recurrence(NamedTuple):
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    key_heads: int
    key_size: int
    value_size: int
    has_sigmoid_gate: bool = False  # Otherwise the gate of the norm is SiLU.

    def __call__(
        self,
        projected: Sequence[Tensor],
        states: Sequence[Tensor],
        starts: Tensor,
        slots: Tensor,
        norm: tuple[Tensor, float] | None,
        counters: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the heads' results, and the gates of their norm. Given its weight and epsilon, it applies it.

        With `counters` it makes one launch, which suits only sequences of a few tokens.
        """
        conv_state, state = states
        if counters is not None:
            inputs = self.step_inputs(projected)
            step = self.step_arguments(inputs, states, starts, slots, norm, counters)
            if not DELTA_STEP.why_not(*step):
                return DELTA_STEP(*step), inputs.z
        channels, z, b, a = self._separated(projected)
        z = z.unflatten(2, (-1, self.value_size))
        rest = state, starts, slots, self.a_log, self.dt_bias, *self._norm_arguments(z, norm)
        q, k, v = self._by_key_head(CAUSAL_CONV(*channels, self.conv_weight, conv_state, starts, slots))
        return DELTA_RULE(q, k, v.flatten(1).unflatten(1, (-1, self.value_size)), a, b, *rest), z

    def check_drafts(
        self, out: Tensor, projected: Sequence[Tensor], states: Sequence[Tensor], starts: Tensor, slots: Tensor,
        accepted: Tensor, norm: tuple[Tensor, float] | None, counters: Tensor,
    ) -> Tensor:  # fmt: skip
        """Writes the heads' results to `out` with `DELTA_DRAFTS`, and returns the gates of their norm."""
        *tokens, z = self.step_inputs(projected)
        rest = self.a_log, self.dt_bias, *self._norm_arguments(z, norm), counters
        DELTA_DRAFTS(out, *tokens, self.conv_weight, *states, starts, slots, accepted, *rest)
        return z

    def step_inputs(self, projected: Sequence[Tensor]) -> StepInputs:
        channels, z, b, a = self._separated(projected)
        q, k, v = channels if channels[1] is not None else self._by_key_head(projected[0])
        v, z = (each.unflatten(2, (-1, self.value_size)) for each in (v, z))
        return StepInputs(q, k, v, a, b, z)

    def step_arguments(
        self, inputs: StepInputs, states: Sequence[Tensor], starts: Tensor, slots: Tensor,
        norm: tuple[Tensor, float] | None, counters: Tensor, *, is_trial: bool = False,
    ) -> Arguments:  # fmt: skip
        """Those of `DELTA_STEP`."""
        *tokens, z = inputs
        rest = self.a_log, self.dt_bias, *self._norm_arguments(z, norm), counters, is_trial
        return *tokens, self.conv_weight, *states, starts, slots, *rest

    def _norm_arguments(self, z: Tensor, norm: tuple[Tensor, float] | None) -> Arguments:
        return (z, *norm, self.has_sigmoid_gate) if norm else NO_NORM

    def _by_key_head(self, channels: Tensor) -> list[Tensor]:
        """q, k and v of `[tokens, channels]`."""
        keys = self.key_heads * self.key_size
        parts = channels.split_with_sizes([keys, keys, channels.shape[1] - 2 * keys], 1)
        return [part.unflatten(1, (self.key_heads, -1)) for part in parts]

    def _separated(self, projected: Sequence[Tensor]) -> tuple[Sequence[Any], Tensor, Tensor, Tensor]:
        """The convolution's channels, z, b and a, as views by key head.

        Qwen3.5 has a projection for each. Qwen3-Next has two, which hold each key head's share of them in turn.
        """
        by_head = (self.key_heads, -1)
        if len(projected) == 4:
            z, b, a = (each.unflatten(1, by_head) for each in projected[1:])
            return (projected[0][:, None], None, None), z, b, a
        qkvz, ba = (each.unflatten(1, by_head) for each in projected)
        values = qkvz.shape[2] // 2 - self.key_size
        *channels, z = qkvz.split_with_sizes([self.key_size, self.key_size, values, values], 2)
        b, a = ba.chunk(2, 2)
        return channels, z, b, a
