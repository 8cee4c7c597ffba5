"""A mixture of experts in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm._ops.formats import tensors_of
from vllm_rocm._ops.fused_linear import GELU_TANH, SILU, activated
from vllm_rocm._weights.fp8 import BLOCK

GPT_OSS = 3
ACTIVATIONS = {"silu": SILU, "gelu_tanh": GELU_TANH, "gpt_oss": GPT_OSS}


class Stack(NamedTuple):
    """One projection of all the experts. Dense, `w` is `[E, m, k]`. With scales it holds codes, for `[E * m, k]`."""

    w: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    bias: Tensor | None = None

    @property
    def k(self) -> int:
        return self.w.shape[-1] if self.scales is None else tensors_of(self.w, self.scales, self.zeros).k

    def count(self, m: int) -> int:
        """How many experts there are, if each has m rows."""
        return self.w.shape[0] if self.scales is None else self.w.shape[0] // max(m, 1)

    def product(self, x: Tensor, expert: int, m: int) -> Tensor:
        y = F.linear(x, self._weight(expert, m, x.dtype))
        return y if self.bias is None else y + self.bias[expert]

    def _weight(self, expert: int, m: int, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.w[expert].to(dtype)
        shared_rows = expert * m % BLOCK  # Of the scales or the zero points, with the expert before.
        rows = tensors_of(self.w, self.scales, self.zeros).rows(slice(expert * m - shared_rows, (expert + 1) * m))
        return rows.dequantize(dtype)[shared_rows:]


def gated(gate_and_up: Tensor, activation: int, interleaved: bool) -> Tensor:
    if interleaved:
        gate_and_up = torch.cat([gate_and_up[..., 0::2], gate_and_up[..., 1::2]], -1)
    if activation != GPT_OSS:
        return activated(gate_and_up, activation)
    gate, up = gate_and_up.chunk(2, -1)
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def mixture(
    x: Tensor, weights: Tensor, ids: Tensor, gate_up: Stack, down: Stack, activation: int, interleaved: bool
) -> Tensor:
    """The sums, in fp32 or wider. This reads the ids on the host, and dequantizes one expert at a time."""
    hidden = x.shape[1]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    y = torch.zeros_like(wide, memory_format=torch.contiguous_format)
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        for expert in () if x.is_meta else ids.unique().tolist():
            if not 0 <= expert < down.count(hidden):
                continue
            is_chosen = ids == expert
            (tokens,) = is_chosen.any(1).nonzero(as_tuple=True)
            activations = gated(gate_up.product(wide[tokens], expert, 2 * down.k), activation, interleaved)
            # Adding a repeated id's weights first gives each token one term, and so the sum a fixed order.
            weight = weights.to(wide.dtype).where(is_chosen, 0)[tokens].sum(1, keepdim=True)
            y.index_add_(0, tokens, weight * down.product(activations.to(x.dtype).to(wide.dtype), expert, hidden))
    return y
