"""A layer that normalises each branch before it adds that to the residual stream.

mixer | its output projection | norm + residual + next norm | MLP | norm + residual + next norm

The launch that adds a branch also does the norm in front of the next block, so the blocks need none of their own.
"""

from typing import Any, NamedTuple

from torch import Tensor

from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks.kinds import Mixer, Mlp
from vllm_rocm._decode.blocks.mlp import MoeMlp
from vllm_rocm._decode.blocks.projection import Norm, Projection, Residual
from vllm_rocm._ops.branch import ADD_BRANCH
from vllm_rocm._ops.gemm.join import joined

_NO_SECOND = None, None, None


class ParallelExperts(NamedTuple):
    """Experts beside a dense MLP. Each result has a norm with the eps of `after_mlp`, which takes their sum."""

    moe: MoeMlp
    dense_weight: Tensor
    experts_weight: Tensor


class InputGate(NamedTuple):
    """A third branch, in which the stream gates the layer's own embedding of each token."""

    gate: Projection
    activation: int
    out: Projection
    after: Norm

    def __call__(self, x: Tensor, embeddings: Tensor) -> Tensor:
        return self.out(joined([self.gate(x), embeddings], self.activation))


class PostNormLayer(NamedTuple):
    mixer: Mixer
    out: Projection
    mlp: Mlp
    first_norm: Norm | None
    after_mixer: Norm
    before_mlp: Norm | None
    after_mlp: Norm
    experts: ParallelExperts | None = None
    input_gate: InputGate | None = None
    scale: Tensor | None = None  # One element, which multiplies the whole stream at the layer's end.

    @property
    def input_width(self) -> int:
        return 0 if self.input_gate is None else self.input_gate.gate.rows

    def __call__(
        self, stream: Residual, cache: Any, batch: Batch, given: Tensor | None, next_norm: Norm | None
    ) -> Residual:
        mixed = self.out(self.mixer(Residual(stream.normed_by(self.first_norm)), cache, batch))
        stream = _added(stream.x, mixed, self.after_mixer, _NO_SECOND, None, self.before_mlp)
        branch = self.mlp.branch(stream.normed_by(None), batch.counters)
        second: tuple[Tensor | None, ...] = _NO_SECOND
        if self.experts is not None:
            moe, dense_weight, experts_weight = self.experts
            second = moe.branch(stream.x, batch.counters), dense_weight, experts_weight
        if self.input_gate is None:
            return _added(stream.x, branch, self.after_mlp, second, self.scale, next_norm)
        assert given is not None
        x = _added(stream.x, branch, self.after_mlp, second, None, None).x
        return _added(x, self.input_gate(x, given), self.input_gate.after, _NO_SECOND, self.scale, next_norm)


def _added(
    residual: Tensor, branch: Tensor, norm: Norm, second: tuple[Tensor | None, ...], scale: Tensor | None,
    next_norm: Norm | None,
) -> Residual:  # fmt: skip
    x, normed = ADD_BRANCH(residual, branch, *norm, *second, scale, *(next_norm or (None, 0.0, 0.0)))
    return Residual(x, normed=None if next_norm is None else normed)
