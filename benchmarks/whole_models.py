"""`model.generate` on whole models in int4, with random weights and published shapes."""

from typing import Any

from benchmarks import decode_step, experts
from benchmarks.common import table
from vllm_rocm import Int4Weight, accelerate
from vllm_rocm._transformers.layers.slots import Slot, int4_groups

# With their layers.
MODELS = {"Llama-3-8B": 32, "Qwen3.5-27B": 64, "Qwen3-30B-A3B": 48, "Qwen3.5-35B-A3B": 40}
CHECKED_LAYERS = 4  # Every kind of layer is among the first four.
CHECKED_STEPS = 96  # A step's error varies tenfold with its experts, so the median of a few is off by half.
ROUTER_GAIN = 6  # The last expert chosen then weighs little, so a near tie for its place hardly moves the logits.


def config_of(name: str, layers: int) -> Any:
    return decode_step.config_of(name, layers) if name in decode_step.MODELS else experts.config_of(name, layers)


def build(name: str, layers: int) -> Any:
    return decode_step.random_model(config_of(name, layers))


def in_int4(model: Any) -> Any:
    accelerate(model)
    # The groups of `int4=128`, without its slow search for the least error. No dense weight outlives its packed one.
    groups = int4_groups(model)
    for slot_name in groups:
        slot = Slot.named(model, slot_name)
        slot.install(Int4Weight.from_float(slot.matrix(), groups[slot_name]))
    return model


def sharpen_routers(model: Any) -> None:
    for path, parameter in model.named_parameters():
        if path.endswith("mlp.gate.weight"):
            parameter.mul_(ROUTER_GAIN)


def check(name: str) -> None:
    """On a few layers. In a deep random mixture, rounding alone leaves even stock's logits unrelated to fp32's."""
    stock = build(name, CHECKED_LAYERS)
    sharpen_routers(stock)
    model = experts.in_four_bits(stock)
    tokens = decode_step.prompts(stock, 1, decode_step.PROMPT + 1 + CHECKED_STEPS)
    exact = decode_step.fp32_logits(stock, tokens)
    error, stock_error = (experts.median_error(decode_step.logits_of(each, tokens), exact) for each in (model, stock))
    decode_step.require_as_accurate(error, stock_error)


def row_of(name: str) -> list[object]:
    check(name)
    token, reading, eight, first = experts.fused_times(in_int4(build(name, MODELS[name])))
    return [name, round(1000 / token), token, reading, eight, round(first)]


def main() -> None:
    header = ["shape", "tokens a second", "a token", "reading", "8 sequences", "first token"]
    table(f"Whole models in int4: milliseconds, a prompt of {decode_step.PROMPT}", header, list(map(row_of, MODELS)))
