"""The gated delta rule against its limit and against vLLM's Triton kernels, and `model.generate` on its models."""

import importlib
import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import experts
from benchmarks.common import MB, check, randn, table
from vllm_rocm import gated_delta_rule
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.deltanet.recurrence import Recurrence
from vllm_rocm._ops.deltanet.sequences import packed
from vllm_rocm._runtime.timing import copies_for, microseconds

KEY_HEADS = 16
HEAD = 128
DECODES = ((1, 32), (8, 32), (32, 32), (32, 48), (128, 32))  # Sequences and value heads.
STEPS = ((1, 32), (1, 48), (8, 32), (8, 48), (32, 32))
PREFILLS = ((1, 4096, 16), (1, 4096, 32), (1, 1024, 32), (1, 16384, 48), (8, 512, 32))  # With the tokens of each.
MODELS = {"Qwen3-Next-80B": 8, "Qwen3.5-9B": 8, "DeepSeek-V3, 32 experts": 4}  # With their layers.

Tokens = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # q, k, v, g and beta.


def tokens_of(count: int, value_heads: int) -> Tokens:
    q, k = randn(2, count, KEY_HEADS, HEAD)
    g, beta = randn(2, count, value_heads, dtype=torch.float32)
    return q, k, randn(count, value_heads, HEAD), -0.1 * g.abs(), beta.sigmoid()


def check_start(out: Tensor, tokens: Tokens, state: Tensor, lengths: list[int]) -> None:
    """Against fp32, which runs in torch."""
    q, k, v, g, beta = (tensor[: sum(lengths)].float() for tensor in tokens)
    batch = packed(lengths, range(len(lengths)), "cuda")
    check(out[: len(q)], gated_delta_rule(q, k, v, g, beta, state.clone(), *batch))


def state_of(sequences: int, value_heads: int) -> Tensor:
    return randn(sequences, value_heads, HEAD, HEAD, dtype=torch.float32)


def decode_row(sequences: int, value_heads: int) -> list[object]:
    tokens = tokens_of(sequences, value_heads)
    batch = packed([1] * sequences, range(sequences), "cuda")
    state = state_of(sequences, value_heads)
    states = [state.clone() for _ in range(copies_for(state.nbytes))]
    limit = microseconds(lambda one: one.neg_(), states)
    cells = []
    for view in (lambda one: one, lambda one: one.mT):
        check_start(gated_delta_rule(*tokens, view(states[0]).copy_(state), *batch), tokens, state, [1] * sequences)
        ours = microseconds(lambda one: gated_delta_rule(*tokens, one, *batch), [view(one) for one in states])
        cells.append(f"{ours:.1f}, {limit / ours:.0%}")
    return [sequences, value_heads, round(state.nbytes / MB), limit, *cells]


def step_row(sequences: int, value_heads: int) -> list[object]:
    channels = (2 * KEY_HEADS + value_heads) * HEAD
    projected = [randn(sequences, width) for width in (channels, value_heads * HEAD, value_heads, value_heads)]
    recurrence = Recurrence(randn(channels, 4), randn(value_heads), randn(value_heads), KEY_HEADS, HEAD, HEAD)
    rest = *packed([1] * sequences, range(sequences), "cuda"), (randn(HEAD), 1e-6)
    first = randn(sequences, channels, 4), state_of(sequences, value_heads)
    sets = [[state.clone() for state in first] for _ in range(copies_for(first[1].nbytes))]
    counters = new_counters("cuda")
    check(recurrence(projected, sets[0], *rest, counters)[0], recurrence(projected, sets[1], *rest)[0])
    two = microseconds(lambda states: recurrence(projected, states, *rest), sets)
    one = microseconds(lambda states: recurrence(projected, states, *rest, counters), sets)
    return [sequences, value_heads, two, one]


def triton_time(sets: list[Tokens], state: Tensor, starts: Tensor, ours: Tensor) -> float:
    """vLLM normalises q and k in the launch before these, so that is not timed."""
    chunk = importlib.import_module("vllm.third_party.flash_linear_attention.ops.chunk")
    transposed = state.mT.contiguous()

    def run(tokens: Any) -> Tensor:
        return chunk.chunk_gated_delta_rule(*tokens, None, transposed, True, starts)[0][0]

    prepared = [[each[None] for each in (F.normalize(q, dim=2), F.normalize(k, dim=2), *rest)] for q, k, *rest in sets]
    check(run(prepared[0]), ours, 2e-2)
    return microseconds(run, prepared, 7)


def prefill_row(sequences: int, length: int, value_heads: int) -> list[object]:
    count = sequences * length
    sets = [tokens_of(count, value_heads) for _ in range(copies_for(2 * count * HEAD * (2 * KEY_HEADS + value_heads)))]
    batch = packed([length] * sequences, range(sequences), "cuda")
    state = state_of(sequences, value_heads)
    out = gated_delta_rule(*sets[0], state.clone(), *batch)
    check_start(out, sets[0], state, [256])
    theirs = triton_time(sets, state, batch[0], out) if importlib.util.find_spec("vllm") else "needs vLLM"
    ours = microseconds(lambda tokens: gated_delta_rule(*tokens, state, *batch), sets, 7)
    return [f"{sequences} x {length}", value_heads, ours, theirs]


def kernels() -> None:
    header = ["sequences", "value heads", "state, MB", "read and write", "transformers' layout", "vLLM's layout"]
    table("Decode, microseconds, and the limit's share of them", header, [decode_row(*case) for case in DECODES])
    header = ["sequences", "value heads", "two launches", "one"]
    table("A step with its convolution and its norm, microseconds", header, [step_row(*case) for case in STEPS])
    header = ["sequences x tokens", "value heads", "ours", "vLLM's Triton"]
    table(f"Prefill, bf16, {KEY_HEADS} key heads, microseconds", header, [prefill_row(*case) for case in PREFILLS])


def main() -> None:
    kernels()
    experts.models(MODELS)
