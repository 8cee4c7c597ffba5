"""vLLM's block of experts, against its own forward pass around the same experts of ours."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from vllm import envs
from vllm.models.qwen4_exp.amd.model import Qwen4ExpSparseMoeBlock

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.sandbox import Sandbox, sandbox

SIZE = 128  # Both the hidden size and an expert's width.
_EXPERTS = 8


def build(box: Sandbox) -> Any:
    widths = dict.fromkeys(("hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"), SIZE)
    settings = transformers.Qwen4ExpTextConfig(num_experts=_EXPERTS, num_experts_per_tok=3, **widths)
    box.config.model_config.hf_text_config = settings
    # The shared expert must not open a stream that the model may have no use for.
    with mock.patch.object(envs, "VLLM_DISABLE_SHARED_EXPERTS_STREAM", True):
        block = box.build(Qwen4ExpSparseMoeBlock, box.config, "check.layers.0.mlp")
    for parameter in block.parameters():
        parameter.copy_(box.random(*parameter.shape) / 8)
    # The logits are then x's first columns, which no rounding can reorder.
    block.gate.weight.copy_(torch.eye(_EXPERTS, SIZE))
    experts = block.experts.routed_experts
    box.build(experts.quant_method.process_weights_after_loading, experts)
    return block


def results(dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    with sandbox(dtype, device) as box:
        block = build(box)
        for n in (1, 2, 9):
            x = box.random(n, SIZE)
            x[:, :_EXPERTS] = torch.rand(n, _EXPERTS).argsort() / 4
            with box.step():
                expected = Qwen4ExpSparseMoeBlock.forward(block, box.on_card(x))
            with box.step():
                yield Result(f"{n} tokens", block(box.on_card(x)), expected)
