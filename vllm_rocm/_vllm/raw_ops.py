"""Our kernels behind the `_rocm_C` ops that vLLM's own library defines."""

import torch
from torch import nn

from vllm_rocm._ops import raw
from vllm_rocm._runtime import library
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._vllm import report, self_check
from vllm_rocm._vllm.hooks import signature_of
from vllm_rocm._vllm.policy import Policy

published: list[str] = []


def prepare() -> None:
    for name in raw.DEFINED_ELSEWHERE:
        if not _has_our_schema(name):
            theirs, ours = (signature_of(getattr(space, name)) for space in (torch.ops._rocm_C, raw.PRIVATE))
            report.warn(f"vllm_rocm skips _rocm_C::{name}, whose schema is {theirs} and not {ours}.")


def take_over(policy: Policy) -> None:
    # vLLM's LLMM1 loses the end of a long row on 32-lane waves.
    wrong = ["LLMM1"] if any(card.arch.wave == 32 for card in policy.cards) else []
    names = [n for n in raw.DEFINED_ELSEWHERE if (policy.prefers_ours or n in wrong) and _has_our_schema(n)]
    if not names or any(self_check.why_not("ops", dtype) for dtype in HALVES):
        return
    for name in names:
        library.publish(name, define=False)
    published.extend(names)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return False  # These ops belong to no layer.


def _has_our_schema(name: str) -> bool:
    return signature_of(getattr(torch.ops._rocm_C, name)) == signature_of(getattr(raw.PRIVATE, name))
