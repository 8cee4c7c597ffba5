"""`model.generate` in int4 on a few layers of each newer family, beside an older one of the same sizes."""

import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from benchmarks import decode_step, experts, whole_models
from benchmarks.common import table
from vllm_rocm import trace
from vllm_rocm._runtime.timing import read_rate
from vllm_rocm._transformers.coverage import parts_of

LAYERS = 12
STEPS = 200
LONG_CONTEXT = 32768
LONG_PROMPT = 4096
CHECKED_PROMPT = 2600  # Beyond the indexer's budget and Gemma's window.
CHECKED_STEPS = 48
CHECKED_EXPERTS = 32

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"


def _sizes(*values: int, **options: Any) -> dict[str, Any]:
    return dict(zip(_SIZES, values, strict=True)) | options


class Shape(NamedTuple):
    model_type: str
    settings: dict[str, Any]
    twin: str | None = None  # The nearest of the families on which the kernels were tuned.
    twin_settings: Mapping[str, Any] = {}
    layers: int = LAYERS


_A3B = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_GEMMA4 = {"sliding_window": 1024, "final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 0}
_K_AS_V = _GEMMA4 | {"attention_k_eq_v": True}
_GLM = {
    **{"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_group": 1, "topk_group": 1},
    **{"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
}
_FLASH_NEXT = {
    **{"linear_num_value_heads": 48, "output_gate_type": "sigmoid", "eos_token_id": 248044},
    **{"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4, "ple_layer_ids": [2], "ngram_vocab_size_base": 200_000},
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_SHARED = {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 18, "sliding_window": 512}

FLASH_NEXT = Shape("qwen4_exp_text", _sizes(248320, 2560, 0, 24, 2, 256, **_FLASH_NEXT), layers=8)
GEMMA4_MOE = Shape(
    "gemma4_text", _sizes(262144, 2816, 2112, 16, 8, 256, num_global_key_value_heads=2, **_K_AS_V | _GEMMA4_EXPERTS)
)
OTHERS = {
    "Gemma-4-31B": Shape(
        "gemma4_text", _sizes(262144, 5376, 21504, 32, 16, 256, num_global_key_value_heads=4, **_K_AS_V), "gemma3_text"
    ),
    "Gemma-4-E4B": Shape(
        "gemma4_text",
        _sizes(262144, 2560, 10240, 8, 2, 256, **_GEMMA4 | _SHARED),
        "gemma3_text",
        {"num_kv_shared_layers": 0},
        42,
    ),
    "Qwen2.5-VL-7B": Shape("qwen2_5_vl", _sizes(152064, 3584, 18944, 28, 4, 128), "qwen2"),
    "Qwen3-VL-8B": Shape("qwen3_vl", _sizes(151936, 4096, 12288, 32, 8, 128), "qwen3"),
    "Qwen3-VL-30B-A3B": Shape("qwen3_vl_moe", _sizes(151936, 2048, 6144, 32, 4, 128, **_A3B), "qwen3_moe"),
    "Ministral-3-8B": Shape("ministral3", _sizes(131072, 4096, 14336, 32, 8, 128), "llama"),
    "GLM-4.7-Flash": Shape(
        "glm4_moe_lite", _sizes(154880, 2048, 10240, 20, 20, 64, **_GLM), "deepseek_v3", {"first_k_dense_replace": 1}
    ),
    "MiniMax-M2": Shape(
        "minimax_m2",
        _sizes(200064, 3072, 1536, 48, 8, 128, num_local_experts=256, num_experts_per_tok=8),
        "qwen3_moe",
        {"moe_intermediate_size": 1536},
        layers=6,
    ),
    "SmolLM3-3B": Shape("smollm3", _sizes(128256, 2048, 11008, 16, 4, 128), "llama", layers=36),
    "OLMo-3-7B": Shape("olmo3", _sizes(100278, 4096, 11008, 32, 32, 128, sliding_window=4096), "gemma3_text"),
    "Muse Glimmer 30B": Shape(
        "muse_glimmer", _sizes(202048, 6656, 19968, 32, 2, 128, sliding_window=2048), "gemma3_text"
    ),
}
_WITH_IMAGES = {
    "qwen2_5_vl": "depth",
    "qwen3_vl": "depth",
    "qwen3_vl_moe": "depth",
    "muse_glimmer": "num_hidden_layers",
}


def build(shape: Shape, **changes: Any) -> Any:
    """With a head of its own, which int4 then takes."""
    settings = shape.settings | {"num_hidden_layers": shape.layers, "tie_word_embeddings": False} | changes
    settings["max_position_embeddings"] = 262144
    if shape.model_type not in _WITH_IMAGES:
        return decode_step.random_model(transformers.AutoConfig.for_model(shape.model_type, **settings))
    tower = {_WITH_IMAGES[shape.model_type]: 1}
    config = transformers.AutoConfig.for_model(shape.model_type, text_config=settings, vision_config=tower)
    with torch.device("cuda"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    return model.eval().requires_grad_(False)


def prompt_of(length: int) -> Tensor:
    return torch.randint(3, 100_000, (1, length), device="cuda")


def call_ms(model: Any, ids: Tensor, tokens: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(ids, max_new_tokens=tokens)
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def median_ms(model: Any, ids: Tensor, tokens: int) -> float:
    """The first call is not timed."""
    with trace() as calls:
        model.generate(ids, max_new_tokens=tokens)
    if reasons := {call.reason for call in calls if call.op == "decode_by_layer"}:
        raise SystemExit(f"the step was not fused: {'; '.join(reasons)}")
    return statistics.median(call_ms(model, ids, tokens) for _ in range(3))


def token_ms(model: Any, context: int = decode_step.PROMPT) -> float:
    ids = prompt_of(context)
    return (median_ms(model, ids, 2 + STEPS) - median_ms(model, ids, 2)) / STEPS


def reading_ms(model: Any) -> float:
    return 1000 * sum(part.token_bytes for part in parts_of(model)) / read_rate(model.device)


def check(shape: Shape) -> None:
    """On a few layers with few experts, against fp32 on the same int4 values."""
    fewer = dict.fromkeys(shape.settings.keys() & {"num_experts", "num_local_experts"}, CHECKED_EXPERTS)
    if shape is FLASH_NEXT:
        fewer["num_experts"] = CHECKED_EXPERTS
    layers = 6 if shape.model_type == "gemma4_text" else whole_models.CHECKED_LAYERS
    if "num_kv_shared_layers" in shape.settings:
        layers = 12
        fewer["num_kv_shared_layers"] = 6
    stock = build(shape._replace(layers=layers), **fewer)
    whole_models.sharpen_routers(stock)
    model = experts.in_four_bits(stock)
    tokens = prompt_of(CHECKED_PROMPT + CHECKED_STEPS)
    exact = decode_step.fp32_logits(stock, tokens, CHECKED_PROMPT)
    logits = (decode_step.logits_of(each, tokens, CHECKED_PROMPT) for each in (model, stock))
    decode_step.require_as_accurate(*(experts.median_error(each, exact) for each in logits))


def times_of(shape: Shape) -> tuple[float, float]:
    model = whole_models.in_int4(build(shape))
    return token_ms(model), reading_ms(model)


def large_row(name: str, shape: Shape) -> list[object]:
    check(shape)
    model = whole_models.in_int4(build(shape))
    prompt = median_ms(model, prompt_of(LONG_PROMPT), 1)
    return [name, shape.layers, reading_ms(model), token_ms(model), token_ms(model, LONG_CONTEXT), round(prompt, 1)]


def twin_row(name: str, shape: Shape) -> list[object]:
    """The twin is charged for the bytes by which the two differ."""
    assert shape.twin is not None
    check(shape)
    token, reading = times_of(shape)
    twins_token, twins_reading = times_of(
        Shape(shape.twin, {**shape.settings, **shape.twin_settings}, layers=shape.layers)
    )
    return [name, shape.layers, reading, token, shape.twin, token / (twins_token + reading - twins_reading)]


def main() -> None:
    header = ["shape", "layers", "reading", "a token", f"after {LONG_CONTEXT}", f"a prompt of {LONG_PROMPT}"]
    rows = [large_row("Flash-Next", FLASH_NEXT), large_row("Gemma-4-26B-A4B", GEMMA4_MOE)]
    table(f"int4: milliseconds, after {decode_step.PROMPT} tokens", header, rows)
    header = ["shape", "layers", "reading", "a token", "twin", "over the twin's"]
    table("Beside an older family of the same sizes", header, [twin_row(*each) for each in OTHERS.items()])
