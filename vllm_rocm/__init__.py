"""LLM inference kernels for AMD GPUs. Importing this registers them as `torch.ops._rocm_C` ops."""

import pkgutil as _pkgutil

__version__ = "0.2.0"

# Lets a checkout that shadows an installed copy, as after `pip install .`, still find the compiled files.
__path__ = _pkgutil.extend_path(__path__, __name__)

from vllm_rocm._ops.attention.kv_cache import write_kv_cache
from vllm_rocm._ops.attention.paged import paged_attention, plan_attention
from vllm_rocm._ops.deltanet.causal_conv import causal_conv1d
from vllm_rocm._ops.deltanet.delta_rule import gated_delta_rule
from vllm_rocm._ops.gemm.dense import linear, select_kernel
from vllm_rocm._ops.gemm.quantized import int4_linear
from vllm_rocm._ops.moe.experts import moe
from vllm_rocm._ops.moe.routing import select_experts
from vllm_rocm._ops.norm import fused_add_rms_norm, gated_rms_norm, rms_norm
from vllm_rocm._runtime.cards import simulate
from vllm_rocm._runtime.trace import Route, trace
from vllm_rocm._transformers.api import accelerate, load_quantized, load_tokenizer
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.fp8 import Fp8Weight
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.mxfp4 import Mxfp4Weight

__all__ = [
    "BlockWeight",
    "Fp8Weight",
    "Int4Weight",
    "Mxfp4Weight",
    "Route",
    "accelerate",
    "causal_conv1d",
    "fused_add_rms_norm",
    "gated_delta_rule",
    "gated_rms_norm",
    "int4_linear",
    "linear",
    "load_quantized",
    "load_tokenizer",
    "moe",
    "paged_attention",
    "plan_attention",
    "rms_norm",
    "select_experts",
    "select_kernel",
    "simulate",
    "trace",
    "write_kv_cache",
]

# pickle stores a function by its module, and this is the one that will not move.
for _name in filter(str.islower, __all__):
    globals()[_name].__module__ = __name__
