"""vLLM's wrappers of its `_rocm_C` ops. A registration can't be undone, so a dispatch mode stands in for it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.platforms import current_platform

from vllm_rocm import _plan
from vllm_rocm._runtime import trace
from vllm_rocm._runtime.cards import card_of
from vllm_rocm._runtime.dtypes import random
from vllm_rocm._runtime.torch_internals import TorchDispatchMode
from vllm_rocm._vllm import raw_ops
from vllm_rocm._vllm.checks import TOKEN_COUNTS, Result
from vllm_rocm._weights.spec import int4_spec

_M = 64
_K = 256
_GROUP = 128


class _OnOurKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        space, _, name = op._schema.name.partition("::")
        if space == "_rocm_C":
            trace.record(trace.Route(name, "the check"))
            op = raw_ops.our_kernel(name, op)
        return op(*args, **kwargs or {})


def results(dtype: torch.dtype, device: torch.device, name: str) -> Iterator[Result]:
    inputs = current_platform.fp8_dtype() if name == "wvSplitKQ" else dtype
    values, call = _product(name, inputs, dtype, device)
    arch = card_of(torch.empty(0, device=device)).arch
    sizes: dict[str, Any] = {"group_size": _GROUP, "scale_dtype": dtype} if name == "wvSplitK_int4_g" else {}
    for n in TOKEN_COUNTS:
        if not _plan.gemm_unsupported(arch, _plan.GemmProblem(name, inputs, n, _M, _K, **sizes)):
            x = random(n, _K, dtype=inputs)
            with _OnOurKernels():
                got = call(x.to(device))
            yield Result(f"{n} tokens of {name}", got, x.float() @ values.T)


def _product(
    name: str, inputs: torch.dtype, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A weight's values, and a function that multiplies tokens by it as vLLM's layers do."""
    units = current_platform.num_compute_units()
    if name == "wvSplitK_int4_g":
        weight = int4_spec(_GROUP).random_rows(_M, _K, dtype)
        _, packed, scales, zeros, *_ = weight
        assert zeros is not None
        values = weight.decode()
        packed, scales, zeros = packed.view(torch.int8).to(device), scales.to(device), zeros.to(device)
        return values, lambda x: _custom_ops.wvSplitK_int4_g(packed, x, scales, units, _GROUP, zeros)
    values = random(_M, _K, dtype=inputs)
    w = values.to(device)
    half, two = (torch.tensor([scale], device=device) for scale in (0.5, 2.0))
    calls = {
        "LLMM1": lambda x: _custom_ops.LLMM1(w, x, 4),
        "wvSplitK": lambda x: _custom_ops.wvSplitK(w, x, units),
        "wvSplitKrc": lambda x: _custom_ops.wvSplitKrc(x, w, units),
        "wvSplitKQ": lambda x: _custom_ops.wvSplitKQ(w, x, dtype, half, two, units),
    }
    return values.float(), calls[name]
