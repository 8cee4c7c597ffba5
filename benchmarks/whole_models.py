"""`model.generate` on whole models in int4, with random weights and published shapes."""

from typing import Any

import torch
from torch import Tensor

from benchmarks import decode_step, experts
from benchmarks.common import table
from vllm_rocm import Int4Weight, accelerate
from vllm_rocm._transformers.layers.slots import Slot, int4_groups

# With their layers.
MODELS = {"Llama-3-8B": 32, "Qwen3.5-27B": 64, "Qwen3-30B-A3B": 48, "Qwen3.5-35B-A3B": 40}


def in_int4(name: str) -> Any:
    model = decode_step.build(name) if name in decode_step.MODELS else experts.build(name, MODELS[name])
    accelerate(model)
    # The groups of `int4=True`, without its slow search for the least error. No dense weight outlives its packed one.
    groups = int4_groups(model)
    for slot_name in groups:
        slot = Slot.named(model, slot_name)
        slot.install(Int4Weight.from_float(slot.matrix(), groups[slot_name]))
    return model


def layer_by_layer(model: Any, tokens: Tensor) -> Tensor:
    """The logits of the decode steps, from the model's own `forward`."""
    cache = model(tokens[:, : decode_step.PROMPT], logits_to_keep=1, use_cache=True).past_key_values
    steps = tokens[:, decode_step.PROMPT : -1].split(1, 1)
    return torch.cat([model(step, past_key_values=cache).logits[0] for step in steps]).float()


def row_of(name: str) -> list[object]:
    model = in_int4(name)
    tokens = decode_step.prompts(model, 1, decode_step.PROMPT + 1 + decode_step.CHECKED_STEPS)
    in_one_pass = model(tokens[:, :-1], logits_to_keep=decode_step.CHECKED_STEPS, use_cache=False).logits[0].float()
    # No fp32 copy fits. So the bar is how far rounding alone sets two paths of `forward` apart.
    fused = experts.median_error(decode_step.logits_of(model, tokens), in_one_pass)
    unfused = experts.median_error(layer_by_layer(model, tokens), in_one_pass)
    if not fused <= 1.5 * unfused:
        raise SystemExit(f"the fused steps of {name} differ from one pass by {fused}, and the unfused by {unfused}")
    token, reading, eight, first = experts.fused_times(model)
    return [name, round(1000 / token), token, reading, eight, round(first), f"{fused:.3f} / {unfused:.3f}"]


def main() -> None:
    header = ["shape", "tokens a second", "a token", "reading", "8 sequences", "first token", "difference"]
    table(f"Whole models in int4: milliseconds, a prompt of {decode_step.PROMPT}", header, list(map(row_of, MODELS)))
