"""A GGUF file's layers: a plain one, a merged one whose parts differ in type, and an embedding."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.checkpoints import CHECKPOINTS, gguf_weight
from vllm_rocm._vllm.checks.linear.dense import products
from vllm_rocm._vllm.checks.sandbox import load, sandbox

_M = 48
_K = 128


def results(dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    yield from products(dtype, device, ["gguf"])
    with sandbox(dtype, device) as box:
        options = {"quant_config": CHECKPOINTS["gguf"].quantization(), "prefix": "check.layer"}
        parts = [gguf_weight(type, _M, _K, dtype) for type in ("Q8_0", "Q5_1")]
        merged = box.build(MergedColumnParallelLinear, _K, [_M] * 2, bias=False, return_bias=False, **options)
        for index, part in enumerate(parts):
            load(merged, part.tensors, index)
        embedding = box.build(VocabParallelEmbedding, _M, _K, **options)
        load(embedding, parts[0].tensors)
        for layer in (merged, embedding):
            box.build(layer.quant_method.process_weights_after_loading, layer)
        x = box.random(3, _K)
        yield Result("parts of two types", merged(box.on_card(x)), F.linear(x, torch.cat([p.values for p in parts])))
        ids = torch.randperm(_M)
        yield Result("an embedding", embedding(ids.to(device)), parts[0].values[ids])
