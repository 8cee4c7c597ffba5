"""LLM inference kernels for AMD GPUs. Importing this registers them as `torch.ops._rocm_C` ops."""

import pkgutil as _pkgutil

# Lets a checkout that shadows an installed copy, as after `pip install .`, still find the compiled files.
__path__ = _pkgutil.extend_path(__path__, __name__)

from vllm_rocm import _ops  # noqa: F401
from vllm_rocm._accelerate import accelerate
from vllm_rocm._cards import simulate
from vllm_rocm._linear import linear
from vllm_rocm._routing import select_kernel
from vllm_rocm._tracing import Route, trace

__all__ = ["Route", "accelerate", "linear", "select_kernel", "simulate", "trace"]
