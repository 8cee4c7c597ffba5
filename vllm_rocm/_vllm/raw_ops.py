"""Our kernels behind the `_rocm_C` ops that vLLM's own library defines."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm_rocm._ops.core import raw
from vllm_rocm._runtime import library
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._vllm import hooks, report, self_check, signatures
from vllm_rocm._vllm.policy import Policy

published: list[str] = []

# A registration lasts as long as its library object.
_library = torch.library.Library("_rocm_C", "IMPL")


def prepare() -> None:
    """Each op is checked by itself, so that a changed one does not cost the others."""


def take_over(policy: Policy) -> None:
    # vLLM's LLMM1 loses the end of a long row on 32-lane waves.
    wrong = ["LLMM1"] if any(card.arch.wave == 32 for card in policy.cards) else []
    for name in raw.DEFINED_ELSEWHERE:
        if policy.prefers_ours or name in wrong:
            with report.skipping_on_error(f"_rocm_C::{name}"):
                _take_over_op(name, "CPU" if policy.cards[0].is_simulated else "CUDA")


def _take_over_op(name: str, key: str) -> None:
    theirs, ours = _overloads(name)
    hooks.require_schema(theirs, ours)
    if any(self_check.why_not("ops", dtype, name) for dtype in HALVES):
        return
    if len(theirs._schema.arguments) == len(ours._schema.arguments):
        library.publish(name, define=False)
    else:
        # Our C++ kernel can't take the added arguments, so a Python one goes before it.
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
        vllms_kernel = functools.partial(torch.library.get_kernel(theirs, key).call_boxed, keys)
        hooks.replace_kernel(_library, name, our_kernel(name, vllms_kernel), key)
    published.append(name)


def our_kernel(name: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """It takes the arguments of vLLM's op."""
    theirs, ours = _overloads(name)
    return signatures.adapted("ops", ours, theirs, fallback)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return False  # These ops belong to no layer.


def _overloads(name: str) -> tuple[Any, Any]:
    """vLLM's op, and ours."""
    return getattr(torch.ops._rocm_C, name).default, getattr(raw.PRIVATE, name).default
