"""The start of a call of `model.generate`, a turn of a long chat, and the cache's memory, on whole models in int4."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks import decode_step, whole_models
from benchmarks.common import MB, table
from vllm_rocm import accelerate, trace

PROMPTS = (32, 512, 4096)
OTHER_PROMPTS = (9, 100, 300, 700, 1500)
CONTEXT = 16384
LONG_CONTEXT = 131072
TURN = 64
REPLY_STEPS = 3
TIMED_STEPS = 64


def wall_ms(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def first_token_ms(model: Any, length: int) -> list[float]:
    """The first call with a prompt of this length, the second, which is traced, and the median of the next five."""
    ids = decode_step.prompts(model, 1, length)
    with trace() as calls:
        first = wall_ms(lambda: model.generate(ids, max_new_tokens=1))
    if reasons := {call.reason for call in calls if call.op == "decode_by_layer"}:
        raise SystemExit(f"the prompt was not fused: {'; '.join(reasons)}")
    second, *later = (wall_ms(lambda: model.generate(ids, max_new_tokens=1)) for _ in range(6))
    return [first, second, statistics.median(later)]


class Chat:
    """A conversation that keeps its cache."""

    def __init__(self, model: Any, length: int) -> None:
        self._model = model
        self.output = model.generate(
            decode_step.prompts(model, 1, length), max_new_tokens=2, return_dict_in_generate=True
        )

    def turn_ms(self, tokens: int, steps: int) -> float:
        """The last reply's last token is not in the cache yet, and is one of `tokens`."""
        ids = torch.cat([self.output.sequences, decode_step.prompts(self._model, 1, tokens - 1)], 1)
        options = {"cache": self.output.cache, "max_new_tokens": 1 + steps, "return_dict_in_generate": True}
        return wall_ms(lambda: setattr(self, "output", self._model.generate(ids, **options)))

    def median_turn_ms(self, steps: int = REPLY_STEPS) -> float:
        return statistics.median([self.turn_ms(TURN, steps) for _ in range(7)][2:])

    def token_ms(self) -> float:
        return (self.median_turn_ms(REPLY_STEPS + TIMED_STEPS) - self.median_turn_ms()) / TIMED_STEPS


def memory_of(model: Any, length: int) -> list[object]:
    """After a call and at its peak, beyond the weights and any recurrent states."""
    model.to(model.device)  # This drops the decoder's workspace, which then counts.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layers = Chat(model, length).output.cache.layers
    after, peak = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    keys = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers if hasattr(layer, "keys"))
    recurrent = (layer for layer in layers if not hasattr(layer, "keys"))
    states = sum(layer.conv_states[0].nbytes + layer.recurrent_states[0].nbytes for layer in recurrent)
    return [round(keys / MB), f"{(after - states) / keys:.3f}", round((peak - after) / MB)]


def token_times(model: Any) -> list[float]:
    ids = decode_step.prompts(model, 1)
    with_graphs = decode_step.token_ms(model, ids, TIMED_STEPS)
    with mock.patch.dict(os.environ, VLLM_ROCM_GRAPHS="0"):
        without = decode_step.token_ms(model, ids, TIMED_STEPS)
    by_cache = [Chat(accelerate(model, kv_cache=kind), CONTEXT).token_ms() for kind in ("int8", "auto")]
    return [with_graphs, without, *reversed(by_cache)]


def main() -> None:
    starts, tokens, memory = [], [], []
    lengths = sorted(PROMPTS + OTHER_PROMPTS)
    for name, layers in whole_models.MODELS.items():
        whole_models.check(name)
        model = whole_models.in_int4(whole_models.build(name, layers))
        first_token_ms(model, 1)
        times = ("{2:.1f} ({0:.0f}, {1:.0f})".format(*first_token_ms(model, length)) for length in lengths)
        starts.append([name, *times, f"{Chat(model, CONTEXT).median_turn_ms():.1f}"])
        tokens.append([name, *token_times(model)])
        memory.append([name, *memory_of(model, CONTEXT), *memory_of(model, LONG_CONTEXT)])
        del model
    title = "Milliseconds to the first token of a prompt, and in the first two calls of its size"
    table(title, ["shape", *map(str, lengths), "a turn"], starts)
    table(
        "Milliseconds a token",
        ["shape", "after 1024", "without graphs", f"after {CONTEXT}", "with an int8 cache"],
        tokens,
    )
    columns = ("keys and values, MB", "held, over those", "more in the call, MB")
    table(f"Memory after {CONTEXT} and {LONG_CONTEXT} tokens", ["shape", *columns, *columns], memory)
