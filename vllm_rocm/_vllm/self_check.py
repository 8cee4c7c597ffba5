"""Nothing has run on AMD silicon, so a family's kernels must agree with their references on the user's own card."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vllm_rocm._ops import OPS, verify
from vllm_rocm._runtime import cards, trace
from vllm_rocm._runtime.dtypes import HALVES, dtype_name
from vllm_rocm._vllm.report import logger

# The ops that each family of the plugin calls.
_OPS = {
    "linear": ("linear",),
    "ops": ("linear", "_llmm1", "int4_linear", "_fp8_gemm"),
    "norms": ("norm", "add_norm"),
    "int4": ("int4_linear",),
    "fp8": ("quantized_linear",),
    "mxfp4": ("quantized_linear",),
    "experts": ("moe",),
    "routing": ("select_experts",),
    "attention": ("write_kv_cache", "paged_attention"),
    "latent": ("paged_attention",),
    "deltanet": ("norm", "causal_conv1d", "gated_delta_rule"),
}


def why_not(family: str, dtype: torch.dtype) -> str | None:
    """The first call runs the kernels on the current card, so it must come after vLLM has chosen one."""
    if dtype not in HALVES:
        return f"the dtype is {dtype_name(dtype)}"
    card = cards.simulation.card or cards.gpu(torch.cuda.current_device())
    return None if _passes(card, family, dtype) else "our kernels failed their check"


@functools.cache
def _passes(card: cards.Card, family: str, dtype: torch.dtype) -> bool:
    fault = next(filter(None, (_fault(card, name, dtype) for name in _OPS[family])), None)
    if fault:
        logger.warning(
            "vllm_rocm leaves %s to vLLM, because on this %s %s. Please report it, with what `vllm-rocm check` prints.",
            *(family, card.name, fault),
        )
    return not fault


@functools.cache
def _fault(card: cards.Card, name: str, dtype: torch.dtype) -> str | None:
    (op,) = (op for op in OPS if op.name == name)
    with _as_in_a_fresh_process(), trace.withheld():
        fault = verify.fault_of([op], dtype, "cpu" if card.is_simulated else "cuda")
    return fault and f"the check of {name} in {dtype_name(dtype)} says {fault}"


@contextmanager
def _as_in_a_fresh_process() -> Iterator[None]:
    """vLLM builds a model under defaults of its own, and the user's seed must not notice the check."""
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_default_dtype(default_dtype)
