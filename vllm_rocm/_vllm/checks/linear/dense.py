"""Linear layers, which the quantized features check in the same way."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F

from vllm_rocm._vllm.checks import TOKEN_COUNTS, Result
from vllm_rocm._vllm.checks.checkpoints import CHECKPOINTS
from vllm_rocm._vllm.checks.sandbox import sandbox


def results(dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    yield from products(dtype, device, ["dense"])
    # Both libraries have another kernel for one token and very few rows.
    yield from products(dtype, device, ["dense"], m=8, has_bias=False, token_counts=[1])


def products(
    dtype: torch.dtype, device: torch.device, kinds: Iterable[str], m: int = 128, has_bias: bool = True,
    token_counts: Iterable[int] = TOKEN_COUNTS,
) -> Iterator[Result]:  # fmt: skip
    k = 256
    for kind in kinds:
        with sandbox(dtype, device) as box:
            tensors, values = CHECKPOINTS[kind].weight(m, k, dtype)
            bias = {"bias": box.random(m)} if has_bias else {}
            layer = box.linear(tensors | bias, m, k, CHECKPOINTS[kind].quantization())
            for n in token_counts:
                x = box.random(n, k)
                yield Result(f"{n} tokens of {kind}", layer(box.on_card(x)), F.linear(x, values, **bias))
