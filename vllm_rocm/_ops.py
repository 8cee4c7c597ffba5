"""Gives the raw ops their fake implementations, and publishes them in `_rocm_C` beside whatever vLLM defines there."""

import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _library

PRIVATE = torch.ops._vllm_rocm


def _product(x: Tensor, w: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[0]))


def _product_weight_first(w: Tensor, x: Tensor, *_: Any) -> Tensor:
    return _product(x, w)


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _nothing(*_: Any) -> None:
    return None


_PUBLIC_FAKES: dict[str, Callable[..., Any]] = {
    "LLMM1": _product_weight_first,
    "wvSplitK": _product_weight_first,
    "wvSplitKrc": _product,
    "gemv_f16_rdna2": _product,
    "rdna_gemm_smallm": _product,
    "skinny_gemm": _product,
    "wvSplitKQ": _nothing,
    "wvSplitK_int4_g": _product_weight_first,
    "int4_dequantize": _nothing,
    "paged_flash_attention": _nothing,
    "write_kv_cache": _nothing,
    "rms_norm": _nothing,
    "fused_add_rms_norm": _nothing,
    "gated_rms_norm": _nothing,
}
_PRIVATE_FAKES: dict[str, Callable[..., Any]] = {
    "dense": _product,
    "int4": _product,
    "fp8": _nothing,
    "norm": _like_first,
    "add_norm": _nothing,
    "read_only": _nothing,
}


def _load_vllms_library() -> None:
    """Defining a name twice aborts the process, so vLLM's definitions must come first. This does not import vLLM."""
    try:
        spec = importlib.util.find_spec("vllm")
    except ValueError:
        return
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        for path in Path(folder).glob("_rocm_C*.so"):
            try:
                torch.ops.load_library(str(path))
            except OSError as error:
                warnings.warn(f"vllm_rocm: vLLM's own {path.name} does not load: {error.__cause__}", stacklevel=2)


def _leave_the_fake_to_vllm(name: str, fake: Callable[..., Any]) -> None:
    """vLLM registers a fake for this op on import, and older torch refuses a second. A catch-all kernel is no fake."""

    def without_data(first: Tensor, *rest: Any) -> Any:
        if not first.is_meta:
            raise RuntimeError(f"{name}: there are no kernels for {first.device.type} tensors")
        return fake(first, *rest)

    torch.library.impl(f"_rocm_C::{name}", "CompositeExplicitAutograd", without_data)


def _register() -> list[str]:
    for name, fake in (_PUBLIC_FAKES | _PRIVATE_FAKES).items():
        torch.library.register_fake(f"_vllm_rocm::{name}", fake)
    _load_vllms_library()
    foreign = [name for name in _PUBLIC_FAKES if hasattr(torch.ops._rocm_C, name)]
    for name, fake in _PUBLIC_FAKES.items():
        if name in foreign:
            continue
        _library.publish(name, define=True)
        if name == "wvSplitK_int4_g":
            _leave_the_fake_to_vllm(name, fake)
        else:
            torch.library.register_fake(f"_rocm_C::{name}", fake)
    return foreign


DEFINED_ELSEWHERE = _register()
