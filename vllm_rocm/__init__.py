"""LLM inference kernels for AMD GPUs. Importing this registers them as `torch.ops._rocm_C` ops."""

import pkgutil as _pkgutil

# Lets a checkout that shadows an installed copy, as after `pip install .`, still find the compiled files.
__path__ = _pkgutil.extend_path(__path__, __name__)

from vllm_rocm import _ops  # noqa: F401
from vllm_rocm._attention import paged_attention, plan_attention, write_kv_cache
from vllm_rocm._cards import simulate
from vllm_rocm._int4.linear import int4_linear
from vllm_rocm._int4.weight import Int4Weight
from vllm_rocm._linear import linear
from vllm_rocm._models.accelerate import accelerate
from vllm_rocm._models.checkpoints import load_quantized
from vllm_rocm._norms import fused_add_rms_norm, gated_rms_norm, rms_norm
from vllm_rocm._routing import select_kernel
from vllm_rocm._tracing import Route, trace

__all__ = [
    "Int4Weight",
    "Route",
    "accelerate",
    "fused_add_rms_norm",
    "gated_rms_norm",
    "int4_linear",
    "linear",
    "load_quantized",
    "paged_attention",
    "plan_attention",
    "rms_norm",
    "select_kernel",
    "simulate",
    "trace",
    "write_kv_cache",
]
