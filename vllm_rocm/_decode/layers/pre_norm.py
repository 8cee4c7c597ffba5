"""The usual layer. Each block has a norm in front of it, and its last product adds the residual.

norm + mixer | its output projection + residual | norm + MLP + residual
"""

from typing import Any, NamedTuple

from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.kinds import Mixer, Mlp
from vllm_rocm._decode.blocks.projection import Norm, Projection, Residual


class DecoderLayer(NamedTuple):
    """An input of its own is added to its result. Qwen3-VL gives its first layers an image's features in that way."""

    mixer: Mixer
    out: Projection
    mlp: Mlp
    input_width: int = 0

    @property
    def first_norm(self) -> Norm | None:
        return self.mixer.split_norm

    def __call__(
        self, stream: Residual, cache: Any, batch: Batch, given: Tensor | None, next_norm: Norm | None
    ) -> Residual:
        stream = self.out.added_to(stream.x, self.mixer(stream, cache, batch), self.mlp.split_norm)
        stream = self.mlp(stream, next_norm, batch.counters)
        return stream if given is None else Residual(stream.x + given)
