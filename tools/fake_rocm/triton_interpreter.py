"""What vLLM's Triton kernels need to run in Triton's interpreter."""

import inspect
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.third_party.flash_linear_attention.ops import chunk_delta_h

_patch_language = interpreter._patch_lang
_patch_tensor = interpreter._patch_lang_tensor
_execute = interpreter.GridExecutor.__call__
_binary_op = interpreter.InterpreterBuilder.binary_op
_cast = interpreter.InterpreterBuilder.cast_impl


def _patch_aliases_too(kernel: Any) -> Any:
    """The delta rule's kernels call `tl.exp` by a name that they bound before the interpreter replaced it."""
    scope = _patch_language(kernel)
    interpreter._patch_builtin(inspect.getmodule(kernel), interpreter.interpreter_builder, scope)
    return scope


def _patch_index_too(tensor: Any, scope: Any) -> None:
    """The interpreter calls int() on arrays of one element, which numpy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _execute_with_private_arguments(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The grid function of vLLM's convolution puts torch tensors back among the converted arguments."""
    if callable(grid := executor.grid):
        executor.grid = lambda arguments: grid(dict(arguments))
    return _execute(executor, *args, **kwargs)


def _binary_op_with_boolean_results(builder: Any, *args: Any) -> Any:
    """A comparison keeps the type of its operands, so a broadcast would turn a mask into integers."""
    result = _binary_op(builder, *args)
    if result.data.dtype == bool:
        result.dtype = tl.int1
    return result


def _cast_to_nearest(builder: Any, source: Any, kind: Any) -> Any:
    """The interpreter truncates to bf16, where a GPU rounds to nearest."""
    if (source.dtype.scalar, kind.scalar) != (tl.float32, tl.bfloat16):
        return _cast(builder, source, kind)
    return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), kind.scalar)


def _gather_states(states: Tensor, slots: Tensor, has_state: Tensor) -> Tensor:
    return states[slots].masked_fill(~has_state[:, None, None, None], 0)


def _scatter_states(states: Tensor, new: Tensor, slots: Tensor) -> None:
    states[slots] = new.to(states.dtype)


def install() -> None:
    interpreter._patch_lang = _patch_aliases_too
    interpreter._patch_lang_tensor = _patch_index_too
    interpreter.GridExecutor.__call__ = _execute_with_private_arguments
    interpreter.InterpreterBuilder.binary_op = _binary_op_with_boolean_results
    interpreter.InterpreterBuilder.cast_impl = _cast_to_nearest
    # This kernel casts its loop counter, which the interpreter leaves a Python int.
    chunk_delta_h.range = lambda *bounds: map(interpreter._implicit_cvt, range(*bounds))
    # These two refuse CPU tensors.
    gdn.gather_initial_states = _gather_states
    gdn.scatter_states = _scatter_states
