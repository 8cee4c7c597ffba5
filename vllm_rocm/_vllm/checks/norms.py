"""vLLM's norm layers, against their own `forward_native`."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers import layernorm

from vllm_rocm._vllm.checks import TOKEN_COUNTS, Result
from vllm_rocm._vllm.checks.sandbox import sandbox

_WIDTH = 128
_OPTIONS: dict[str, list[dict[str, Any]]] = {
    "RMSNorm": [{}, {"has_weight": False}],
    "GemmaRMSNorm": [{}],
    "RMSNormGated": [{"norm_before_gate": True, "activation": name} for name in ("silu", "sigmoid")],
}


def results(dtype: torch.dtype, device: torch.device, kind: str) -> Iterator[Result]:
    with sandbox(dtype, device) as box:
        for options in _OPTIONS[kind]:
            # The epsilon is large enough to show.
            layer = box.build(getattr(layernorm, kind), _WIDTH, eps=0.5, **options)
            layer.weight.copy_(box.random(_WIDTH))
            for n in TOKEN_COUNTS:
                inputs = box.on_card(box.random(2, n, _WIDTH))
                for count in (1, 2):
                    # Either forward may write to its inputs.
                    both = (forward(*inputs[:count].clone()) for forward in (layer, layer.forward_native))
                    got, expected = (torch.cat(each) if isinstance(each, tuple) else each for each in both)
                    yield Result(f"{n} tokens of {kind}", got, expected)
