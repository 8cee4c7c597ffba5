"""The gate of the n-gram layer, with its three norms.

vLLM already keeps the table in the host's memory, and reads a step's rows from the card without a wait. That stays.
So does its convolution, whose state holds drafts in a layout of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.models.qwen4_exp.amd import ple_layer

from vllm_rocm._ops.hyper.ngram_gate import NGRAM_GATE
from vllm_rocm._vllm import hooks, report, self_check, signatures
from vllm_rocm._vllm.flash_next.subclasses import require_an_eager_model
from vllm_rocm._vllm.policy import Policy


def ple_gate(
    theirs: Callable[..., tuple[Tensor, Tensor]], key: Tensor, value: Tensor, hidden: Tensor, norm_key_w: Tensor,
    norm_query_w: Tensor, norm_conv_w: Tensor, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tensors = key, value, hidden, norm_key_w.data, norm_query_w.data, norm_conv_w.data
    if report.leaves_call("ngrams", _why_not(value.shape[1], hidden.dtype)):
        return theirs(*tensors, eps)
    return NGRAM_GATE(*tensors, eps, 1.0)


def _why_not(hidden_size: int, dtype: torch.dtype) -> str | None:
    return "the hidden size is no multiple of 8" if hidden_size % 8 else self_check.why_not("ngrams", dtype)


def prepare() -> None:
    require_an_eager_model()
    hooks.require_attributes(ple_layer, "ple_gate Qwen4ExpPLELayer")


def take_over(policy: Policy) -> None:
    """The layer calls the function by its name."""
    theirs = ple_layer.ple_gate
    ours = signatures.adapted("ngrams", functools.partial(ple_gate, theirs), theirs, theirs)
    vars(ours)["theirs"] = theirs  # The check's reference.
    hooks.replace(ple_layer, "ple_gate", ours)


def runs(layer: Any, dtype: torch.dtype) -> bool:
    return isinstance(layer, ple_layer.Qwen4ExpPLELayer) and not _why_not(layer.hidden_size, dtype)
