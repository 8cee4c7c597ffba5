"""Asks one of vLLM's functions which kernel it would give a product to, by running it up to that kernel."""

import contextlib
from collections.abc import Callable
from typing import Any

from vllm_rocm._runtime.torch_internals import TorchDispatchMode

BLAS = "the BLAS"
ANOTHER_LIBRARY = "another library"  # AITER or Triton.

_BLAS_OPS = ("linear", "matmul", "mm", "addmm", "mv", "addmv", "bmm", "baddbmm")


class _ReachedError(Exception):
    pass


class _StopAtTheKernel(TorchDispatchMode):
    kernel = ANOTHER_LIBRARY

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        space, _, name = op._schema.name.partition("::")
        if space == "_rocm_C" or (space == "aten" and name in _BLAS_OPS):
            self.kernel = name if space == "_rocm_C" else BLAS
            raise _ReachedError
        return op(*args, **kwargs or {})


def kernel_of(product: Callable[..., Any], *arguments: Any) -> str:
    """The name of an op in vLLM's HIP library, BLAS or ANOTHER_LIBRARY.

    The tensors must be real ones, because another library's kernel is not stopped.
    """
    mode = _StopAtTheKernel()
    with contextlib.suppress(_ReachedError), mode:
        product(*arguments)
    return mode.kernel
