"""vLLM's attention layer on our backend, against attention over whole sequences in torch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from vllm_rocm._ops.attention.reference import attend
from vllm_rocm._ops.deltanet.sequences import packed
from vllm_rocm._vllm.attention.paged import VllmRocmAttentionBackend
from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.batches import LENGTH, NAME, SEQUENCES, stepped
from vllm_rocm._vllm.checks.sandbox import sandbox

_HEADS = 4
_KV_HEADS = 2
_HEAD = 64
SCALE = 0.1


def results(dtype: torch.dtype, device: torch.device, has_fp8_cache: bool) -> Iterator[Result]:
    for window, softcap, sinks in ((0, 0.0, None), (9, 1.5, torch.randn(_HEADS))):
        with sandbox(dtype, device) as box:
            box.config.cache_config.cache_dtype = "fp8" if has_fp8_cache else "auto"
            options: dict[str, Any] = {"per_layer_sliding_window": window or None, "logits_soft_cap": softcap or None}
            options |= {"cache_config": box.config.cache_config, "attn_backend": VllmRocmAttentionBackend}
            options |= {} if sinks is None else {"sinks": sinks.to(device)}
            layer = box.build(Attention, _HEADS, _HEAD, SCALE, _KV_HEADS, prefix=NAME, **options)
            q = box.random(SEQUENCES, LENGTH, _HEADS, _HEAD)
            k, v = box.random(2, SEQUENCES, LENGTH, _KV_HEADS, _HEAD)
            if has_fp8_cache:
                # The cache then holds these values exactly.
                k, v = (each.to(current_platform.fp8_dtype()).float() for each in (k, v))
                k, v = k * float(layer._k_scale.fill_(0.5)), v * float(layer._v_scale.fill_(2.0))
            inputs = [each.flatten(2) for each in (q, k, v)]
            yield from stepped(box, layer, inputs, attended(q, k, v, window, softcap, sinks))


def attended(
    q: Tensor, k: Tensor, v: Tensor, window: int = 0, softcap: float = 0.0, sinks: Tensor | None = None
) -> Tensor:
    """The inputs are [SEQUENCES, LENGTH, heads, head size], so each sequence is one block of a cache."""
    out = q.new_empty(*q.shape[:3], v.shape[3])
    starts, blocks = packed([LENGTH] * SEQUENCES, range(SEQUENCES))
    sequences = blocks[:, None], starts, starts.diff(), LENGTH, LENGTH
    attend(out.flatten(0, 1), q.flatten(0, 1), k, v, *sequences, SCALE, True, window, softcap, sinks, None, None)
    return out.flatten(2)
