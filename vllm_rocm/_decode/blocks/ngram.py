"""The n-gram layer, from the rows of its table on. It adds to the streams in front of an ordinary layer.

injection | key, value | norms + gate | convolution + state + residual
"""

from typing import NamedTuple

from torch import Tensor

from vllm_rocm._decode.blocks.hyper_connection import StreamNorm, Streams
from vllm_rocm._decode.blocks.projection import Projections, Residual
from vllm_rocm._ops.hyper.dilated_conv import DILATED_CONV
from vllm_rocm._ops.hyper.ngram_gate import NGRAM_GATE


class NGram(NamedTuple):
    projections: Projections  # The key and the value.
    key_norm: StreamNorm
    query_norm: StreamNorm
    conv_norm: StreamNorm
    conv_weight: Tensor
    dilation: int

    def state_shape(self, sequences: int) -> tuple[int, int, int]:
        """As transformers has it."""
        channels, taps = self.conv_weight.shape
        return sequences, channels, (taps - 1) * self.dilation

    def token_bytes(self) -> int:
        return 13 * len(self.conv_weight)  # Three versions of the streams, the key, the value and the gate's results.

    def __call__(
        self, streams: Streams, rows: Tensor, state: Tensor, starts: Tensor, slots: Tensor, *, is_trial: bool = False
    ) -> tuple[Streams, Tensor]:
        """Returns the new streams, and the inputs by which `ADVANCE_CONV` can advance the state that a trial left."""
        norms = self.key_norm, self.query_norm, self.conv_norm
        x = streams.injected()
        key, value = self.projections.apart(Residual(rows))
        gated, inputs = NGRAM_GATE(key, value, x, *(norm.weight for norm in norms), norms[0].eps, norms[0].offset)
        x = DILATED_CONV(inputs, gated, x, self.conv_weight, self.dilation, state, starts, slots, is_trial)
        return Streams(streams.stream_count, x), inputs
