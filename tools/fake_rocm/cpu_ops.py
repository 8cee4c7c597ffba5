"""In torch, the few compiled ops that stay vLLM's in the tested models. PyPI's vLLM has them for NVIDIA alone."""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers import utils as layers
from vllm.platforms import current_platform

_library = torch.library.Library("_C", "FRAGMENT")


def dense_product(layer: object, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """vLLM keeps CPU tensors from its op, and the plugin registers for CUDA alone. So this asks for that kernel."""
    op = torch.ops.vllm.rocm_unquantized_gemm.default
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CUDA"):
        return op(x, weight, bias)
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), x, weight, bias)


def topk_softmax(
    weights: Tensor, ids: Tensor, _: Tensor, logits: Tensor, renormalize: bool = False, is_padding: Tensor | None = None
) -> None:
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices if is_padding is None else best.indices.masked_fill(is_padding[:, None], -1))


def concat_and_cache_mla(latents: Tensor, keys: Tensor, cache: Tensor, slots: Tensor, **_: Any) -> None:
    tokens = (slots >= 0).nonzero()[:, 0]
    cache[slots[tokens] // cache.shape[1], slots[tokens] % cache.shape[1]] = torch.cat([latents, keys], 1)[tokens]


def scaled_fp8_quant(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return (x / scale).to(current_platform.fp8_dtype()), scale


def install() -> None:
    layers.rocm_unquantized_gemm = dense_product
    _custom_ops.topk_softmax = topk_softmax
    _custom_ops.scaled_fp8_quant = scaled_fp8_quant
    _custom_ops.concat_and_cache_mla = concat_and_cache_mla
    torch.cuda.is_current_stream_capturing = lambda: False  # A CPU build of torch raises.
    # The activation layers look their ops up when they are built, even if they then run in torch.
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        if not hasattr(torch.ops._C, name):
            _library.define(f"{name}(Tensor! out, Tensor x) -> ()")
