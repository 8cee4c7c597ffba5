"""How much of a model goes through our kernels on one card."""

import dataclasses
import functools
from collections.abc import Iterable

import torch

from vllm_rocm._ops.core.definition import layer_calls
from vllm_rocm._ops.core.layers import Layer
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._transformers.coverage import Coverage, ModelPart


def coverage_on(card: Card, parts: Iterable[ModelPart], dtype: torch.dtype) -> Coverage:
    """For one token."""

    @functools.cache
    def why_torch(layer: Layer) -> str | None:
        routes = (op.decide(card, *call.arguments).route for op, call in layer_calls(layer, 1, dtype, "meta"))
        return next((route.reason for route in routes if route.op == TORCH), None)

    return Coverage.of(parts, lambda layer: why_torch(dataclasses.replace(layer, name="")))
