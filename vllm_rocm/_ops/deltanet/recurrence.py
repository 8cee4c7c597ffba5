"""The convolution and the delta rule together, which are all that lies between Gated DeltaNet's projections."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from vllm_rocm._ops.deltanet.causal_conv import CAUSAL_CONV
from vllm_rocm._ops.deltanet.delta_rule import DELTA_RULE, NO_NORM


class Recurrence(NamedTuple):
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    key_heads: int
    key_size: int
    value_size: int

    def __call__(
        self,
        projected: Sequence[Tensor],
        states: Sequence[Tensor],
        starts: Tensor,
        slots: Tensor,
        norm: tuple[Tensor, float] | None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the heads' results, and the gates of their norm. Given its weight and epsilon, it applies it."""
        conv_state, state = states
        channels, z, b, a = self._separated(projected)
        z = z.unflatten(2, (-1, self.value_size))
        convolved = CAUSAL_CONV(*channels, self.conv_weight, conv_state, starts, slots)
        keys = self.key_heads * self.key_size
        q, k = convolved[:, : 2 * keys].unflatten(1, (2, self.key_heads, self.key_size)).unbind(1)
        v = convolved[:, 2 * keys :].unflatten(1, (-1, self.value_size))
        gated_norm = (z, *norm) if norm else NO_NORM
        return DELTA_RULE(q, k, v, a, b, state, starts, slots, self.a_log, self.dt_bias, *gated_norm), z

    def _separated(self, projected: Sequence[Tensor]) -> tuple[Sequence[Tensor | None], Tensor, Tensor, Tensor]:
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
