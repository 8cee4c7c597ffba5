"""The second half of a layer. Each kind returns a residual with its own branch added.

dense      norm + gate, up + activation | down + residual
experts    norm + router | choice | a shared expert's two launches | gate, up + activation | down | sum + residual
"""

from typing import NamedTuple

from torch import Tensor

from vllm_rocm._decode.blocks.projection import Norm, Projection
from vllm_rocm._ops.moe.experts import Experts
from vllm_rocm._ops.moe.routing import ROUTER_LOGITS, SELECT_EXPERTS


class DenseMlp(NamedTuple):
    gate_up: Projection
    down: Projection
    after: Norm | None = None  # Some families normalise a branch before they add it.

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return add_branch(residual, self.down, self.gate_up(x), self.after)


class Routing(NamedTuple):
    """The arguments of `select_experts` after the logits."""

    bias: Tensor | None
    top_k: int
    sigmoid: bool = False
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


class MoeMlp(NamedTuple):
    norm: Norm
    router: Tensor
    routing: Routing
    experts: Experts
    router_bias: Tensor | None = None
    shared: DenseMlp | None = None
    shared_gate: Tensor | None = None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        normed, logits = ROUTER_LOGITS(x, *self.norm, self.router, self.router_bias, self.shared_gate)
        weights, ids = SELECT_EXPERTS(logits[:, : len(self.router)], *self.routing)
        if self.shared and self.shared_gate is not None:
            return self.experts(normed, weights, ids, residual, self.shared(normed, None), logits[:, -1])
        if self.shared:
            residual = self.shared(normed, residual)
        return self.experts(normed, weights, ids, residual)


def add_branch(residual: Tensor | None, projection: Projection, x: Tensor, norm: Norm | None) -> Tensor:
    return projection(x, residual) if norm is None else norm(projection(x), residual)
