"""vLLM's hyper-connection, against its own methods. Ours replace them whole, so only this meets a new formula."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.models.qwen4_exp.amd.hyperconnection import GatedResidual, HyperConnectionConfig

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.sandbox import Sandbox, sandbox

HIDDEN = 64
_RANK = 24
_EPS = 0.5  # It is large enough to show.
_TOKEN_COUNTS = (1, 8, 33)


def build(box: Sandbox, streams: int, *, injects: bool) -> Any:
    config = HyperConnectionConfig(streams, HIDDEN, box.dtype, False, _RANK, _EPS, hc_per_branch_norm=True)
    layer = box.build(GatedResidual, config, use_combine=injects, prefix="check")
    for parameter in layer.parameters():
        parameter.copy_(box.random(*parameter.shape) / 4)
    return layer


def results(dtype: torch.dtype, device: torch.device, streams: int) -> Iterator[Result]:
    with sandbox(dtype, device) as box:
        layer, last = (build(box, streams, injects=injects) for injects in (True, False))
        calls = [(layer, "combine_and_mix", n) for n in _TOKEN_COUNTS]
        calls += [(layer, "mix", 2), (layer, "combine", 2), (last, "combine_and_mix", 2)]
        for each, method, n in calls:
            widths = (streams * HIDDEN, HIDDEN, streams)[: 1 if method == "mix" else None]
            inputs = [box.on_card(box.random(n, width)) for width in widths]
            both = getattr(GatedResidual, method)(each, *inputs), getattr(each, method)(*inputs)
            for expected, got in zip(*((one,) if method == "combine" else one for one in both), strict=True):
                if expected is not None:
                    yield Result(f"{n} tokens of {method}", got.flatten(), expected.flatten())
