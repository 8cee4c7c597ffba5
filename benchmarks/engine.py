"""vLLM's engine on faked ROCm, compiled and with graphs: stock with TRITON_ATTN against the plugin's defaults."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from benchmarks.common import table
from benchmarks.engine_steps import Case
from tools import fake_rocm

ARCH = "gfx1030"
PREFILL = Case(1, 2048, is_prefill=True)
FEW = (Case(1, 1024), Case(8, 1024), Case(1, 8192), PREFILL)
MANY = (Case(64, 128), *FEW)

W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$", "re:.*linear_attn.*"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128},
        }
    },
}
_LLAMA = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
_QWEN = {"head_dim": 128, "norm_topk_prob": True, "num_hidden_layers": 12, "quantization_config": W4A16}
_NEXT = {"num_hidden_layers": 12, "num_nextn_predict_layers": 1, "quantization_config": W4A16}
_FLASH_NEXT = {
    "hidden_size": 2560,
    "num_hidden_layers": 8,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 20_000,  # A thousandth of the published table.
    "eos_token_id": 248044,
    "mtp_num_hidden_layers": 1,
    "quantization_config": W4A16 | {"ignore": [r"re:(?!.*\.experts\b).*"]},  # All but the routed experts.
}


class Model(NamedTuple):
    kind: str  # The start of its config's name in transformers.
    changes: dict[str, Any]  # What differs from that class's default config.
    cases: tuple[Case, ...]
    drafts: int = 0  # From its MTP layer. A step then checks that many, and drafts the next.


MODELS = {
    "Qwen3-30B-A3B W4A16, 12 layers": Model("Qwen3Moe", _QWEN, FEW),
    "Qwen3-Next-80B W4A16, 12 layers": Model("Qwen3Next", _NEXT, FEW),
    "Qwen3-Next-80B W4A16, 12 layers, with 3 drafts": Model("Qwen3Next", _NEXT, FEW[:2], drafts=3),
    "Flash-Next W4A16, 8 layers": Model("Qwen4ExpText", _FLASH_NEXT, FEW),
    "Flash-Next W4A16, 8 layers, with 3 drafts": Model("Qwen4ExpText", _FLASH_NEXT, FEW[:2], drafts=3),
    "Llama-3-8B bf16": Model("Llama", _LLAMA, MANY),
    "Llama-3-8B W4A16": Model("Llama", _LLAMA | {"quantization_config": W4A16}, MANY),
}
MODELS_AT_ONCE = 2  # Both sides of so many fit in 80 GB.

OPTIONS = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 8448,
    "max_num_batched_tokens": PREFILL.context,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 2 << 30,
    "gpu_memory_utilization": 0.02,
    "kernel_config": {"enable_jit_warmup": False},  # With it, stock vLLM does not start on gfx103x.
}
# Each side's VLLM_ROCM_PLUGIN and options.
SIDES: dict[str, tuple[str, dict[str, str]]] = {
    "stock": ("off", {"attention_backend": "TRITON_ATTN"}),
    "ours": ("", {}),
}


def start(name: str, side: str, root: Path) -> tuple[subprocess.Popen[bytes], Path]:
    kind, changes, cases, drafts = MODELS[name]
    setting, options = SIDES[side]
    folder = root / f"{list(MODELS).index(name)}-{side}"
    config = getattr(transformers, f"{kind}Config")
    architecture = f"{kind.removesuffix('Text')}ForCausalLM"
    config(architectures=[architecture], max_position_embeddings=32768, **changes).save_pretrained(folder)
    sizes = sorted({case.sequences * tokens for case in cases for tokens in (1, 1 + drafts)})
    batches = {
        "max_num_seqs": max(case.sequences for case in cases),
        "compilation_config": {"cudagraph_capture_sizes": sizes},
        "speculative_config": {"method": "mtp", "num_speculative_tokens": drafts} if drafts else None,
    }
    arguments = json.dumps({"model": str(folder), **OPTIONS, **batches, **options}), json.dumps(cases)
    # In one process, so that the profiler sees the worker.
    variables = {"VLLM_ROCM_PLUGIN": setting, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.engine_steps", *arguments, root / "lock", folder / "results.json"],
            env=fake_rocm.environment(folder, ARCH, "cuda") | variables,
            stdout=log,
            stderr=log,
        )
    return process, folder


def results_of(process: subprocess.Popen[bytes], folder: Path) -> list[dict[str, Any]]:
    if process.wait():
        raise SystemExit(f"an engine failed:\n{(folder / 'log.txt').read_text()[-4000:]}")
    return json.loads((folder / "results.json").read_text())


def rows_of(names: list[str], root: Path) -> list[list[object]]:
    engines = {name: [start(name, side, root) for side in SIDES] for name in names}
    rows: list[list[object]] = []
    try:
        for name, sides in engines.items():
            for case, *both in zip(MODELS[name].cases, *(results_of(*side) for side in sides), strict=True):
                kernels = [sum(result["kernels"].values()) for result in both]
                walls = [result["wall"] for result in both]
                cells = (f"{stock:.2f} / {ours:.2f}, {stock / ours:.2f}x" for stock, ours in (kernels, walls))
                rows.append([name, case, *cells])
    finally:
        for process, _ in (side for sides in engines.values() for side in sides):
            process.kill()
    return rows


def main() -> None:
    if not importlib.util.find_spec("vllm"):
        print("\nThe engine's benchmark needs vLLM.")
        return
    names = list(MODELS)
    with tempfile.TemporaryDirectory() as root:
        groups = (names[first : first + MODELS_AT_ONCE] for first in range(0, len(names), MODELS_AT_ONCE))
        rows = [row for group in groups for row in rows_of(group, Path(root))]
    header = ["model", "sequences x context", "kernel time", "wall time"]
    table(f"A step as {ARCH}, stock / plugin, milliseconds", header, rows)
