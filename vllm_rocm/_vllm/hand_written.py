"""Whether one of vLLM's kernel classes runs a kernel that was written for AMD cards.

A class's name does not say: names change between releases, and a new class may only dequantize for the BLAS.
So this reads which functions the class's forward pass can call.
"""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType

from vllm import _custom_ops

_FORWARDS = ("apply_weights", "apply")
# vLLM's HIP library, AITER, and the product of two fp8 matrices, which is hipBLASLt's.
_LIBRARIES = re.compile(r"_rocm_C|_scaled_mm|aiter(\..*)?|rocm_aiter_.*")


def why_vllm_keeps(kernel: type | None) -> str | None:
    """`kernel` is the class that vLLM would choose, if it has one."""
    return f"it has {kernel.__name__}" if kernel and is_hand_written(kernel) else None


@functools.cache
def is_hand_written(kernel: type) -> bool:
    waiting = [method for name in _FORWARDS if (method := _function(getattr(kernel, name, None)))]
    seen = set(waiting)
    while waiting:
        function = waiting.pop()
        for name in _names(function.__code__):
            if _LIBRARIES.fullmatch(name):
                return True
            callees = set(_callees(kernel, function, name)) - seen
            seen |= callees
            waiting += callees
    return False


def _names(code: CodeType) -> Iterator[str]:
    """The globals, attributes and modules that the code mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _callees(kernel: type, caller: FunctionType, name: str) -> Iterator[FunctionType]:
    """What `name` may call: a method, a wrapper of a compiled op, or a function of the caller's own module.

    Helpers in other modules are left out, since those that Triton kernels share may quantize with AITER.
    """
    candidates = getattr(kernel, name, None), getattr(_custom_ops, name, None)
    # The body of `torch.ops.vllm.name` is called `name`, `name_impl` or `_name_impl`.
    body = re.compile(rf"_?{re.escape(name)}(_impl)?")
    local = (_function(value) for key, value in caller.__globals__.items() if body.fullmatch(key))
    yield from filter(None, map(_function, candidates))
    yield from (function for function in local if function and function.__module__ == caller.__module__)


def _function(value: object) -> FunctionType | None:
    function = inspect.unwrap(getattr(value, "__func__", value)) if callable(value) else None
    return function if isinstance(function, FunctionType) else None
