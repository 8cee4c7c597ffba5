"""The second half of a layer. Each kind returns its input with its own branch added.

dense      norm + gate, up + activation | down + residual
experts    norm + router + choice | gate, up + activation | down + sum + residual

A shared expert that differs from the routed ones takes a dense MLP's two launches.
"""

from typing import NamedTuple

from torch import Tensor

from vllm_rocm._decode.blocks.projection import Norm, Projection, Residual
from vllm_rocm._ops.gemm.before_norm import can_split_norm
from vllm_rocm._ops.moe.before_norm import MOE_BEFORE_NORM
from vllm_rocm._ops.moe.experts import MOE, NO_SHARED, Experts, Shared
from vllm_rocm._ops.moe.router import ROUTE_TOKENS


class DenseMlp(NamedTuple):
    gate_up: Projection
    down: Projection
    after: Norm | None = None  # Some families normalise a branch before they add it.

    @property
    def split_norm(self) -> Norm | None:
        return self.gate_up.split_norm

    def __call__(self, stream: Residual, next_norm: Norm | None, counters: Tensor) -> Residual:
        return add_branch(stream.x, self.down, self.gate_up.of_residual(stream), self.after, next_norm)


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
    shared_among_routed: Shared = NO_SHARED  # The weights of `shared`, if they can run in the experts' launches.
    split_norm: None = None  # The router's launch has the whole norm.

    def __call__(self, stream: Residual, next_norm: Norm | None, counters: Tensor) -> Residual:
        x = stream.x
        router = self.router, self.router_bias, self.shared_gate
        normed, logits, weights, ids = ROUTE_TOKENS(x, *self.norm, *router, *self.routing, counters)
        shared = self.shared_among_routed
        if self.shared and shared.down is None:
            shared = Shared(self.shared.down(self.shared.gate_up(normed)))
        if self.shared_gate is not None:
            shared = shared._replace(logits=logits[:, -1])
        arguments = self.experts.arguments(normed, weights, ids, x, shared)
        if next_norm is None or not can_split_norm(self.experts.down.weight, next_norm.weight.dtype, x.shape[1]):
            return Residual(MOE(*arguments))
        return Residual(*MOE_BEFORE_NORM(*arguments, next_norm.weight, next_norm.offset))


def add_branch(
    residual: Tensor, projection: Projection, x: Tensor, norm: Norm | None, next_norm: Norm | None
) -> Residual:
    return projection.added_to(residual, x, next_norm) if norm is None else Residual(norm(projection(x), residual))
