"""The gate that vLLM's n-gram layer calls, against its own."""

from collections.abc import Iterator

import torch
from vllm.models.qwen4_exp.amd import ple_layer

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.sandbox import sandbox

_STREAMS = 4
_HIDDEN = 64
_EPS = 0.5  # It is large enough to show.


def results(dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    with sandbox(dtype, device) as box:
        weights = box.on_card(box.random(3, _STREAMS * _HIDDEN) / 4)
        for n in (1, 5):
            streams = box.random(n, _STREAMS, _HIDDEN)
            # A square root magnifies the rounding of a product near zero, so each key leans to or from its stream.
            key = box.random(*streams.shape) / 4 + streams * box.random(n, _STREAMS, 1).sign() / 4
            projected = box.on_card(torch.cat([key.flatten(1), box.random(n, _HIDDEN)], 1))
            arguments = *projected.split(_STREAMS * _HIDDEN, 1), box.on_card(streams.flatten(1)), *weights, _EPS
            for got, expected in zip(
                ple_layer.ple_gate(*arguments), ple_layer.ple_gate.theirs(*arguments), strict=True
            ):
                yield Result(f"{n} tokens", got, expected)
