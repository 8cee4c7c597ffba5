"""vLLM's hand-written kernels, as calls that `vllm-rocm bench` and `tune` can time beside ours."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from vllm_rocm._ops.core import raw
from vllm_rocm._ops.core.definition import Op
from vllm_rocm._ops.gemm.dense import LINEAR
from vllm_rocm._ops.gemm.quantized import QUANTIZED_LINEAR
from vllm_rocm._runtime.cards import Card
from vllm_rocm._vllm.policy import module_of

_FEATURES = {LINEAR.name: "linear", QUANTIZED_LINEAR.name: "int4"}


def vllms_kernel(card: Card, op: Op, arguments: tuple[Any, ...]) -> Callable[..., Tensor] | None:
    """It takes the op's arguments. On an arch that vLLM's kernels were not written for they trap, so none is given."""
    if op.name not in _FEATURES or "wvSplitK" not in raw.DEFINED_ELSEWHERE or not card.arch.vllm_has_wv_split_k:
        return None
    try:
        feature = module_of(_FEATURES[op.name])
        feature.prepare()
        return feature.vllms_kernel(*arguments)
    except Exception as error:  # Our own timings are still worth having.
        warnings.warn(f"vllm_rocm can't time vLLM's kernel for {op.name}: {error!r}", stacklevel=2)
        return None
