"""usage: python -m benchmarks.engine_steps OPTIONS CASES LOCK RESULTS    One engine of benchmarks/engine.py.

Several start at once. Each holds the lock shared while it loads and compiles, and alone while it times.
"""

import collections
import fcntl
import itertools
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

STEPS = 16
ROUNDS = 3
WARM_STEPS = 4

Measure = Callable[[Callable[[], None]], Any]


class Case(NamedTuple):
    sequences: int
    context: int
    is_prefill: bool = False

    def __str__(self) -> str:
        return f"a prefill of {self.context}" if self.is_prefill else f"{self.sequences} x {self.context}"


class Engine:
    def __init__(self, options: dict[str, Any]) -> None:
        import vllm

        self.engine = vllm.LLM(**options).llm_engine
        self.sampling = vllm.SamplingParams
        self.ids = map(str, itertools.count())

    def add(self, case: Case, new_tokens: int) -> list[str]:
        sampling = self.sampling(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        names = list(itertools.islice(self.ids, case.sequences))
        vocabulary = range(3, self.engine.model_config.get_vocab_size())
        for name in names:
            self.engine.add_request(name, {"prompt_token_ids": random.choices(vocabulary, k=case.context)}, sampling)
        return names

    def finish(self) -> None:
        while self.engine.has_unfinished_requests():
            self.engine.step()

    def steps(self, count: int = STEPS) -> None:
        for _ in range(count):
            self.engine.step()

    def measure_prefill(self, case: Case, measure: Measure) -> Any:
        self.add(case, 1)
        return measure(self.finish)

    def measure(self, case: Case, measure: Measure, rounds: int) -> list[Any]:
        """`measure` gets a function that runs one prefill, or STEPS steps of decode."""
        if case.is_prefill:
            return [self.measure_prefill(case, measure) for _ in range(rounds)]
        chunks = -(-case.sequences * case.context // self.engine.vllm_config.scheduler_config.max_num_batched_tokens)
        # No sequence may end while it is timed, even if all its drafts are accepted.
        most_a_step = 1 + self.engine.vllm_config.num_speculative_tokens
        names = self.add(case, (chunks + 2 * WARM_STEPS + rounds * STEPS) * most_a_step)
        self.steps(chunks + WARM_STEPS)
        results = [measure(self.steps) for _ in range(rounds)]
        self.engine.abort_request(names)
        self.finish()
        return results


def wall_ms(run: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def kernel_ms(run: Callable[[], None]) -> dict[str, float]:
    """By the kernel's name."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    times: dict[str, float] = collections.defaultdict(float)
    for event in profiler.events() or ():
        # vLLM's annotations appear as events on the device too.
        if event.device_type.name == "CUDA" and not event.name.startswith(("execute_", "##")):
            times[event.name] += event.device_time / 1000
    return times


def main(options: str, typed_cases: str, lock_path: str, results_path: str) -> None:
    cases = [Case(*case) for case in json.loads(typed_cases)]
    with Path(lock_path).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        engine = Engine(json.loads(options))
        for case in cases:
            engine.measure(case, wall_ms, 1)  # Triton compiles now.
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The profiler slows every later launch, so wall times come first.
        walls = [statistics.median(engine.measure(case, wall_ms, ROUNDS)) for case in cases]
        results = []
        for case, wall in zip(cases, walls, strict=True):
            steps = 1 if case.is_prefill else STEPS
            (kernels,) = engine.measure(case, kernel_ms, 1)
            results.append({"wall": wall / steps, "kernels": {name: ms / steps for name, ms in kernels.items()}})
        Path(results_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # vLLM takes seconds to shut down, during which the next engine is being timed.
