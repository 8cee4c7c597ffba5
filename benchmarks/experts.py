"""One layer of experts against the read limit, and `model.generate` on mixtures with random weights."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import decode_step
from benchmarks.common import cold_time, read_time, table
from vllm_rocm import Mxfp4Weight, accelerate, trace
from vllm_rocm._ops.core.layers import ExpertsLayer
from vllm_rocm._ops.moe.experts import MOE
from vllm_rocm._runtime.timing import read_rate
from vllm_rocm._transformers.coverage import parts_of
from vllm_rocm._transformers.layers.slots import Slot, dense_slots, fitting_group, quantized_weights
from vllm_rocm._weights.fp8 import FP8_BY_BLOCK
from vllm_rocm._weights.mxfp4 import MXFP4_SPEC
from vllm_rocm._weights.spec import DENSE, WeightSpec, int4_spec

TOKENS = (1, 8, 64, 2048)
FORMATS = {"bf16": DENSE, "int4": int4_spec(128), "fp8": FP8_BY_BLOCK, "MXFP4": MXFP4_SPEC}
# The experts, how many a token takes, the hidden size and the width.
LAYERS = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "Qwen3-Next-80B": (512, 10, 2048, 512),
    "Gemma-4-26B": (128, 8, 2816, 704),
    "GLM-4.5-Air": (128, 8, 4096, 1408),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
}
_QWEN = {"hidden_size": 2048, "head_dim": 128, "num_key_value_heads": 4, "norm_topk_prob": True}
_QWEN_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-30B-A3B": ("qwen3_moe", _QWEN),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32}),
    "Qwen3-Next-80B": ("qwen3_next", {}),
    "Qwen3.5-9B": ("qwen3_5_text", {}),
    "Qwen3.5-27B": ("qwen3_5_text", _QWEN_27B),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", {}),
    "DeepSeek-V3, 32 experts": ("deepseek_v3", {"n_routed_experts": 32, "first_k_dense_replace": 1}),
}
TIMED_MODELS = {"Qwen3-30B-A3B": 12, "gpt-oss-20b": 12}  # With their layers.


def layer_cell(layer: ExpertsLayer, tokens: int) -> str:
    call = MOE.layer_call(layer, tokens, torch.bfloat16, "cuda")
    assert call is not None
    time = cold_time(MOE, call.arguments)
    return f"{time:.1f}, {read_time(MOE.read_bytes(call.arguments)) / time:.0%}"


def layers() -> None:
    rows = []
    for name, (experts, top_k, hidden, width) in LAYERS.items():
        for label, spec in FORMATS.items():
            gate_up, down = (_widest(spec, k) for k in (hidden, width))
            layer = ExpertsLayer(name, experts, top_k, hidden, width, gate_up, down)
            rows.append([name, label, *(layer_cell(layer, tokens) for tokens in TOKENS)])
    title = "moe in bf16: microseconds, and the share of that which reading the chosen experts takes"
    table(title, ["layer", "weights", *(f"n = {tokens}" for tokens in TOKENS)], rows)


def _widest(spec: WeightSpec, k: int) -> WeightSpec:
    """int4 gets the groups that `accelerate` would give it."""
    return int4_spec(fitting_group(k)) if spec.format == "int4" else spec


def config_of(name: str, layers: int) -> Any:
    model_type, options = MODELS[name]
    return transformers.AutoConfig.for_model(model_type, num_hidden_layers=layers, **options)


def in_four_bits(stock: Any) -> Any:
    """gpt-oss's experts are MXFP4, as published. `stock` gets the same values, so one fp32 run serves both."""
    model = decode_step.sharing_weights(stock)
    for slot in dense_slots(model).values():
        if slot.holds_experts and stock.config.model_type == "gpt_oss":
            slot.install(Mxfp4Weight.from_float(slot.matrix()))
    for name, weight in quantized_weights(decode_step.in_groups_of_128(model)).items():
        Slot.named(stock, name).install_dense(weight.dequantize())
    return model


def median_error(logits: Tensor, exact: Tensor) -> float:
    """Of the steps. In a few of them, rounding sends a token to another expert."""
    return float(((logits - exact).norm(dim=1) / exact.norm(dim=1)).median())


def fused_times(model: Any) -> list[float]:
    prompts = functools.partial(decode_step.prompts, model)
    with trace() as calls:
        model.generate(prompts(1), max_new_tokens=3)
    if reasons := {call.reason for call in calls if call.op == "decode_by_layer"}:
        raise SystemExit(f"the step was not fused: {'; '.join(reasons)}")
    reading = 1000 * sum(part.token_bytes for part in parts_of(model)) / read_rate(model.device)
    one, eight = (decode_step.token_ms(model, prompts(count)) for count in (1, 8))
    return [one, reading, eight, decode_step.first_token_ms(model, prompts(1))]


def model_rows(name: str, layers: int) -> list[list[object]]:
    stock = decode_step.random_model(config_of(name, layers))
    name = f"{name}, {layers} layers"
    four_bits = in_four_bits(stock)
    tokens = decode_step.prompts(stock, 1, decode_step.PROMPT + 1 + decode_step.CHECKED_STEPS)
    exact = decode_step.fp32_logits(stock, tokens)
    stock_error = median_error(decode_step.logits_of(stock, tokens), exact)
    ids = decode_step.prompts(stock, 1)
    times = decode_step.token_ms(stock, ids, decode_step.STOCK_STEPS), "", "", decode_step.first_token_ms(stock, ids)
    rows: list[list[object]] = [[name, "stock", *times, f"{stock_error:.3f}"]]
    for label, model in (("accelerate", accelerate(stock)), ("accelerate, 4 bits", four_bits)):
        error = median_error(decode_step.logits_of(model, tokens), exact)
        decode_step.require_as_accurate(error, stock_error)
        rows.append([name, label, *fused_times(model), f"{error:.3f}"])
    return rows


def models(chosen: dict[str, int]) -> None:
    rows = [row for name, layers in chosen.items() for row in model_rows(name, layers)]
    header = ["shape", "model", "a token", "reading", "8 sequences", "first token", "error"]
    table(f"Milliseconds, a prompt of {decode_step.PROMPT}", header, rows)


def main() -> None:
    layers()
    models(TIMED_MODELS)
