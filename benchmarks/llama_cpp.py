"""usage: python -m benchmarks.llama_cpp LLAMA_BENCH    Times `model.generate` beside that build of llama-bench.

Both read the same GGUF file, which is written to the temporary folder and takes up to 22 GB.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import decode_step, experts, prompts, whole_models
from benchmarks.common import table
from benchmarks.random_gguf import write_random_gguf
from vllm_rocm import load_quantized
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

FILES = (*((name, "Q4_K_M") for name in whole_models.MODELS), ("Qwen3.5-27B", "UD-Q4_K_XL"))


def fastest(llama_bench: str, file: Path, *options: str) -> dict[tuple[int, int, int], float]:
    """Milliseconds, by the tokens of the context, the prompt and the reply."""
    command = [llama_bench, "-m", str(file), "-ngl", "99", "-fa", "1", "-r", "3", "-o", "jsonl", *options]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    times: dict[tuple[int, int, int], float] = {}
    for case in map(json.loads, lines):
        key = case["n_depth"], case["n_prompt"], case["n_gen"]
        times[key] = min(*(sample / 1e6 for sample in case["samples_ns"]), times.get(key, torch.inf))
    return times


def llama_cpp_times(llama_bench: str, file: Path) -> list[float]:
    """For a token, each prompt and a turn. Each is its fastest sample, at the better of two sizes of batch."""
    starts = fastest(llama_bench, file, "-p", ",".join(map(str, prompts.PROMPTS)), "-n", "0", "-ub", "512,2048")
    steps = prompts.TIMED_STEPS
    depths = decode_step.PROMPT, prompts.CONTEXT
    sizes = "-p", str(prompts.TURN), "-n", str(steps), "-d", ",".join(map(str, depths))
    late = fastest(llama_bench, file, *sizes, "-ub", "2048")
    token, late_token = (late[depth, 0, steps] / steps for depth in depths)
    turn = late[prompts.CONTEXT, prompts.TURN, 0] + prompts.REPLY_STEPS * late_token
    return [token, *(starts[0, length, 0] for length in prompts.PROMPTS), turn]


def our_times(model: Any) -> list[float]:
    token = decode_step.token_ms(model, decode_step.prompts(model, 1), prompts.TIMED_STEPS)
    starts = [prompts.first_token_ms(model, length)[-1] for length in prompts.PROMPTS]
    return [token, *starts, prompts.Chat(model, prompts.CONTEXT).median_turn_ms()]


def loaded(file: Path) -> Any:
    model = load_quantized(file, dtype=torch.bfloat16, device="cuda")
    model.generation_config.eos_token_id = None  # Random weights may choose it.
    return model


def check(file: Path, name: str, recipe: str) -> None:
    """On a few layers, against the same values as dense weights. `whole_models.check` has the reasons."""
    write_random_gguf(file, whole_models.config_of(name, whole_models.CHECKED_LAYERS), recipe)
    model, dense = loaded(file), loaded(file)
    for each in (model, dense):
        whole_models.sharpen_routers(each)
    for slot, weight in quantized_weights(dense).items():
        Slot.named(dense, slot).install_dense(weight.dequantize())
    tokens = decode_step.prompts(model, 1, decode_step.PROMPT + 1 + whole_models.CHECKED_STEPS)
    exact = decode_step.fp32_logits(dense, tokens)  # This leaves its weights in bf16.
    decode_step.require_as_accurate(
        *(experts.median_error(decode_step.logits_of(each, tokens), exact) for each in (model, dense))
    )


def row_of(llama_bench: str, file: Path, name: str, recipe: str) -> list[object]:
    check(file, name, recipe)
    write_random_gguf(file, whole_models.config_of(name, whole_models.MODELS[name]), recipe)
    start = time.perf_counter()
    model = loaded(file)
    load = f"{file.stat().st_size / 1e9:.1f} GB in {time.perf_counter() - start:.0f} s"
    ours = our_times(model)
    del model
    torch.cuda.empty_cache()
    pairs = zip(ours, llama_cpp_times(llama_bench, file), strict=True)
    return [name, recipe, load, *(f"{a:.2f} / {b:.2f}, {b / a:.2f}x" for a, b in pairs)]


def main(llama_bench: str) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        rows = [row_of(llama_bench, Path(folder) / "model.gguf", *case) for case in FILES]
    header = [
        "shape",
        "types",
        "our load",
        "a token",
        *(f"a prompt of {length}" for length in prompts.PROMPTS),
        "a turn",
    ]
    table("Milliseconds, ours / llama.cpp's, and our speed over its", header, rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
