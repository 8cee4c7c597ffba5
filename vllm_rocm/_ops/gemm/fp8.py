"""vLLM's product of fp8 tokens and fp8 weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, Op, register, to_torch
from vllm_rocm._ops.core.layout import as_gemm_input, row_alignment
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._ops.gemm.decision import GemmDecision
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import FP8S, random
from vllm_rocm._runtime.trace import Route


class Fp8Gemm(Op):
    name = "_fp8_gemm"
    category = "fp8"
    mutates = ("out",)
    raw_ops = (RawOp("wvSplitKQ"), RawOp("fp8_gemm", is_public=False))

    def reference(self, x: Tensor, weight: Tensor, out: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
        out.copy_(x.float() @ weight.float().T * scale_a * scale_b)

    def route(self, card: Card, x: Tensor, weight: Tensor, *_: Tensor) -> Decision:
        problem = _plan.GemmProblem("wvSplitKQ", x.dtype, len(x), len(weight), x.shape[1], row_alignment(weight))
        reason = _plan.gemm_unsupported(card.arch, problem)
        return to_torch(reason) if reason else GemmDecision.of(Route("wvSplitKQ", "fp8 tokens and weights"), problem)

    def launch(
        self, decision: Decision, x: Tensor, weight: Tensor, out: Tensor, scale_a: Tensor, scale_b: Tensor
    ) -> None:
        PRIVATE.wvSplitKQ(weight, as_gemm_input(x), None, out, scale_a, scale_b, 1)

    def planned_launches(self, card: Card, decision: GemmDecision, *_: object) -> list[_plan.PlannedLaunch]:
        return decision.launches(card)

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        for encoding in FP8S:
            x = random(3, 2064, dtype=encoding)
            weight = random(50, 2064, dtype=encoding)
            yield x, weight, random(3, 50, dtype=dtype), torch.tensor(0.5), torch.tensor(0.25)


FP8_GEMM = register(Fp8Gemm())
