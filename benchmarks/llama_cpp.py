"""usage: python -m benchmarks.llama_cpp LLAMA_BENCH    Times `model.generate` beside that build of llama-bench.

llama.cpp gets a Q4_K_M file of the same shape, which is written to the temporary folder and takes up to 22 GB.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import prompts, whole_models
from benchmarks.common import table
from benchmarks.random_gguf import write_q4_k_m


def llama_cpp_times(llama_bench: str, file: Path) -> list[float]:
    """For each prompt and then the turn. Each is its fastest sample, at the better of two sizes of batch."""

    def fastest(*options: str) -> dict[tuple[int, int], float]:
        command = [llama_bench, "-m", str(file), "-ngl", "99", "-fa", "1", "-r", "3", "-o", "jsonl", *options]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        times: dict[tuple[int, int], float] = {}
        for case in map(json.loads, lines):
            key = case["n_prompt"], case["n_gen"]
            times[key] = min(*(sample / 1e6 for sample in case["samples_ns"]), times.get(key, torch.inf))
        return times

    starts = fastest("-p", ",".join(map(str, prompts.PROMPTS)), "-n", "0", "-ub", "512,2048")
    steps = prompts.TIMED_STEPS
    late = fastest("-p", str(prompts.TURN), "-n", str(steps), "-d", str(prompts.CONTEXT), "-ub", "2048")
    turn = late[prompts.TURN, 0] + prompts.REPLY_STEPS * late[0, steps] / steps
    return [*(starts[length, 0] for length in prompts.PROMPTS), turn]


def our_times(name: str) -> list[float]:
    whole_models.check(name)
    model = whole_models.in_int4(whole_models.build(name, whole_models.MODELS[name]))
    starts = [prompts.first_token_ms(model, length)[-1] for length in prompts.PROMPTS]
    return [*starts, prompts.Chat(model, prompts.CONTEXT).median_turn_ms()]


def main(llama_bench: str) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    rows = []
    for name, layers in whole_models.MODELS.items():
        with torch.no_grad():
            ours = our_times(name)
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "model.gguf"
            write_q4_k_m(file, whole_models.config_of(name, layers))
            theirs = llama_cpp_times(llama_bench, file)
        rows.append([name, *(f"{a:.1f} / {b:.1f}, {b / a:.2f}x" for a, b in zip(ours, theirs, strict=True))])
    header = ["shape", *(f"a prompt of {length}" for length in prompts.PROMPTS), "a turn"]
    table("Milliseconds, ours / llama.cpp's, and our speed over its", header, rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
