"""Layers of experts with exact values, and their results in fp64, pair by pair."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import vllm_rocm
from tests.kernels.gemm.weights import Known, small
from vllm_rocm._ops.moe.experts import Experts
from vllm_rocm._ops.moe.reference import ACTIVATIONS

# The names of the experts' kernels start so. Few tokens use the quantized formats' own.
PRODUCTS = ("expert_", "int4_", "fp8_", "mxfp4_", "two_level_")


def _known(name, experts, m, k, dtype, device):
    if name != "dense":
        known = small(name, experts * m, k, device)
        return Known(known.module, known.values.view(experts, m, k))
    values = torch.randint(-7, 8, (experts, m, k), device=device)
    return Known(values.to(dtype), values.double())


@dataclass
class Layer:
    gate_up: Known
    down: Known
    dtype: torch.dtype
    activation: str = "silu"
    interleaved: bool = False
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    @classmethod
    def random(cls, name, experts, hidden, width, dtype, device, *, down=None, biased=False, **options):
        layer = cls(
            _known(name, experts, 2 * width, hidden, dtype, device),
            _known(down or name, experts, hidden, width, dtype, device),
            dtype,
            **options,
        )
        if biased:
            layer.gate_up_bias = torch.randn(experts, 2 * width, device=device).to(dtype)
            layer.down_bias = 50 * torch.randn(experts, hidden, device=device).to(dtype)
        return layer

    def tokens(self, n, top_k):
        """The gate and up come out near 2, where every activation bends. x has no subnormals, which gfx90a flushes."""
        values = self.gate_up.values
        experts, _, hidden = values.shape
        x = 2 * torch.randn(n, hidden, device=values.device) / values.square().mean().sqrt() / hidden**0.5
        x[x.abs() < torch.finfo(self.dtype).tiny] = 0
        ids = torch.randint(experts, (n, top_k), device=x.device, dtype=torch.int32)
        return x.to(self.dtype), torch.rand(n, top_k, device=x.device) + 0.1, ids

    def __call__(self, x, weights, ids):
        options = {name: getattr(self, name) for name in ("activation", "interleaved", "gate_up_bias", "down_bias")}
        return vllm_rocm.moe(x, self.gate_up.module, self.down.module, weights, ids, **options)

    def arguments(self, *tokens):
        tensors = self.gate_up.module, self.down.module, self.gate_up_bias, self.down_bias
        return Experts.of(*tensors, ACTIVATIONS[self.activation], self.interleaved).arguments(*tokens)

    def exact(self, x, weights, ids, nudge=0.0):
        """`nudge` is a relative change to the activations before they are rounded."""
        y = torch.zeros_like(x, dtype=torch.float64)
        for token, chosen in enumerate(ids.tolist()):
            for choice, expert in enumerate(chosen):
                if 0 <= expert < len(self.down.values):
                    y[token] += weights[token, choice].double() * self._expert(x[token].double(), expert, nudge)
        return y

    def _expert(self, x, expert, nudge):
        both = self.gate_up.values[expert] @ x + (0 if self.gate_up_bias is None else self.gate_up_bias[expert])
        gate, up = (both[0::2], both[1::2]) if self.interleaved else both.chunk(2)
        if self.activation == "gpt_oss":
            gate = gate.clamp(max=7)
            activations = (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)
        else:
            activations = up * (F.silu(gate) if self.activation == "silu" else F.gelu(gate, approximate="tanh"))
        y = self.down.values[expert] @ (activations * (1 + nudge)).to(self.dtype).double()
        return y if self.down_bias is None else y + self.down_bias[expert]


def assert_close(got, exact):
    """The weights are exact in 16 bits and the activations were rounded alike, so a row is within one rounding.

    In a rare row, an activation lies so near the middle of two values that its fp32 sum rounds to the other one.
    """
    assert got.shape == exact.shape
    errors = (got.double() - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-300) / torch.finfo(got.dtype).eps
    assert errors.quantile(0.99) <= 0.5 and errors.max() <= 2
