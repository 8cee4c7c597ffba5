"""The second half of a layer. Each kind returns its input with its own branch added.

dense      norm + gate, up + activation | down + residual
experts    norm + router + choice | gate, up + activation | down + sum + residual

A shared expert that differs from the routed ones takes a dense MLP's two launches, as any does in a prompt.
"""

from typing import NamedTuple

from torch import Tensor

from vllm_rocm._decode.blocks.projection import Norm, Projection, Residual, has_many_tokens
from vllm_rocm._ops.gemm.before_norm import can_split_norm
from vllm_rocm._ops.gemm.in_fp32 import LINEAR_IN_FP32
from vllm_rocm._ops.moe.before_norm import MOE_BEFORE_NORM
from vllm_rocm._ops.moe.experts import MOE, NO_SHARED, Experts, Shared
from vllm_rocm._ops.moe.router import ROUTE_TOKENS
from vllm_rocm._ops.moe.routing import SELECT_EXPERTS


class DenseMlp(NamedTuple):
    gate_up: Projection
    down: Projection
    after: Norm | None = None  # Some families normalise a branch before they add it.

    @property
    def split_norm(self) -> Norm | None:
        return self.gate_up.split_norm

    def token_bytes(self) -> int:
        return 3 * self.gate_up.rows  # The gate, up and their product.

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

    def token_bytes(self) -> int:
        """Each of a token's experts has its activations, and its result in fp32."""
        routed = self.routing.top_k * (2 * self.experts.down.weight.k + 4 * len(self.norm.weight))
        return routed + (self.shared.token_bytes() if self.shared else 0)

    def __call__(self, stream: Residual, next_norm: Norm | None, counters: Tensor) -> Residual:
        x = stream.x
        normed, logits, weights, ids = self._routed(x, counters)
        shared = self.shared_among_routed
        if has_many_tokens(x):
            shared = NO_SHARED
            next_norm = None
        if self.shared and shared.down is None:
            shared = Shared(self.shared.down(self.shared.gate_up(normed)))
        if self.shared_gate is not None:
            shared = shared._replace(logits=logits[:, -1])
        arguments = self.experts.arguments(normed, weights, ids, x, shared)
        if next_norm is None or not can_split_norm(self.experts.down.weight, next_norm.weight.dtype, x.shape[1]):
            return Residual(MOE(*arguments))
        return Residual(*MOE_BEFORE_NORM(*arguments, next_norm.weight, next_norm.offset))

    def _routed(self, x: Tensor, counters: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`route_tokens` reads the router once for each token, but only it takes a router in fp32."""
        if not has_many_tokens(x) or self.router.dtype != x.dtype:
            return ROUTE_TOKENS(x, *self.norm, self.router, self.router_bias, self.shared_gate, *self.routing, counters)
        normed = self.norm(x)
        gate = None if self.shared_gate is None else self.shared_gate[None]
        logits = LINEAR_IN_FP32(normed, self.router, self.router_bias, gate)
        weights, ids = SELECT_EXPERTS(logits[:, : len(self.router)], *self.routing)
        return normed, logits, weights, ids


def add_branch(
    residual: Tensor, projection: Projection, x: Tensor, norm: Norm | None, next_norm: Norm | None
) -> Residual:
    return projection.added_to(residual, x, next_norm) if norm is None else Residual(norm(projection(x), residual))
