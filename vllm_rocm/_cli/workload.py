"""One linear layer with random weights on the GPU, as `bench` and `tune` time it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_rocm import Int4Weight, _cards, _ops, _plan, _routing, _timing, int4_linear, linear
from vllm_rocm._cards import Card
from vllm_rocm._cli.common import fail, places
from vllm_rocm._eligibility import dtype_name
from vllm_rocm._int4.linear import fused_plans
from vllm_rocm._tracing import TORCH

Call = Callable[[Any], Tensor]


class WrongResult(Exception):
    pass


def real_card(command: str) -> Card:
    if places(None, ["gfx942"])[0].device != "cuda" or isinstance(card := _cards.gpu(torch.cuda.current_device()), str):
        fail(f"{command} times a GPU, and this is the simulator. `vllm-rocm check` says why.")
    return card


class Workload:
    def __init__(self, card: Card, m: int, k: int, dtype: torch.dtype, group: int, device: str = "cuda") -> None:
        self.card, self.m, self.k, self.dtype, self.group = card, m, k, dtype, group
        self.dense = torch.randn(m, k, device=device, dtype=dtype)
        self.weight: Any = self.dense
        self.nbytes = self.dense.nbytes
        if group:
            self.weight = Int4Weight.from_float(self.dense, group)
            self.dense, self.nbytes = self.weight.dequantize(), sum(t.nbytes for t in self.weight.buffers())
        self.copies = [self.weight, *(copy.deepcopy(self.weight) for _ in range(_timing.copies_for(self.nbytes) - 1))]

    def tokens(self, n: int) -> Tensor:
        return torch.randn(n, self.k, device=self.dense.device, dtype=self.dtype)

    def ours(self, x: Tensor) -> Call:
        return (lambda weight: int4_linear(x, weight)) if self.group else (lambda weight: linear(x, weight))

    def torch_time(self, x: Tensor) -> float:
        """On dense weights, whatever ours are."""
        return _timing.microseconds(
            lambda weight: F.linear(x, weight), _timing.rotation(self.dense) if self.group else self.copies
        )

    def vllms(self, x: Tensor) -> Call | None:
        """vLLM's own kernel, if it has one for this call. Elsewhere it traps on the device, so it is not tried."""
        has_kernel = (
            self.card.arch.family in ("cdna2", "cdna3", "cdna4", "rdna3", "rdna4") and len(x) <= 4 and self.m > 8
        )
        if self.group or self.k % 8 or not has_kernel or "wvSplitK" not in _ops.DEFINED_ELSEWHERE:
            return None
        units = torch.cuda.get_device_properties(x.device).multi_processor_count
        return lambda weight: torch.ops._rocm_C.wvSplitK(weight, x, None, units)

    def candidates(self, x: Tensor) -> dict[str, Call]:
        """By the names that a tuning table uses, the default first. Empty when no kernel takes the call."""
        arch, n, ops = self.card.arch, len(x), _ops.PRIVATE

        def fused(choice: int) -> Call:
            return lambda weight: ops.int4.default(x, *weight._parts()[:3], None, self.group, choice)

        def dense(choice: int) -> Call:
            return lambda weight: ops.dense.default(x, weight, None, _plan.dense_op_number(op), choice)

        if self.group:
            return {
                repr(plan): fused(plan.choice) for plan in fused_plans(arch, self.dtype, n, self.m, self.k, self.group)
            }
        if (op := _routing.route(arch, n, self.m, self.k, self.dtype, False).op) == TORCH:
            return {}
        plans = _plan.dense_plans(op, arch, dtype_name(self.dtype), n, self.m, self.k)
        return {repr(plan): dense(plan.choice) for plan in plans} | {TORCH: lambda weight: F.linear(x, weight)}

    def time(self, x: Tensor, call: Call, replays: int = 15) -> float:
        """Nothing is timed before it is seen to be right."""
        expected = F.linear(x, self.dense).float()
        if not (error := float((call(self.weight) - expected).norm() / expected.norm())) < 1e-2:
            raise WrongResult(f"a kernel's result for {len(x)} x {self.m} x {self.k} is off by {error:.1e}")
        return _timing.microseconds(call, self.copies, replays)

    def read_time(self) -> float:
        buffers: Sequence[Tensor] = (
            [self.dense.new_ones(self.nbytes // 2) for _ in self.copies] if self.group else self.copies
        )
        return _timing.read_limit(buffers)
