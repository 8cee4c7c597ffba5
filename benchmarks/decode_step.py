"""`model.generate`, timed as a user calls it, on models with random weights and published shapes."""

import copy
import functools
import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.common import MB, table
from vllm_rocm import Int4Weight, accelerate, trace
from vllm_rocm._runtime.timing import read_rate

PROMPT = 1024
STEPS = 200
STOCK_STEPS = 16
COMPILED_STEPS = 48
CHECKED_STEPS = 8
ERROR_BOUND = 1.5
# With one size of cache, it compiles once.
COMPILED: dict[str, Any] = {"cache_implementation": "static", "max_cache_len": PROMPT + 64}
SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama-3-8B": ("llama", (128256, 4096, 14336, 32, 32, 128), {}),
    "Qwen3-4B": ("qwen3", (151936, 2560, 9728, 36, 32, 128), {"tie_word_embeddings": True}),
    "Gemma-3-12B": ("gemma3_text", (262208, 3840, 15360, 48, 16, 256), {"sliding_window": 1024}),
    "Llama-3.2-3B": ("llama", (128256, 3072, 8192, 28, 24, 128), {"tie_word_embeddings": True}),
}


def config_of(name: str, layers: int | None = None) -> Any:
    model_type, sizes, options = MODELS[name]
    options = options | dict(zip(_SIZES, sizes, strict=True))
    options["num_hidden_layers"] = layers or options["num_hidden_layers"]
    return transformers.AutoConfig.for_model(model_type, num_key_value_heads=8, max_position_embeddings=8192, **options)


def build(name: str, layers: int | None = None) -> Any:
    return random_model(config_of(name, layers))


def random_model(config: Any) -> Any:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None  # Every call then runs to its full length.
    return model.eval().requires_grad_(False)


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def prompts(model: Any, sequences: int, length: int = PROMPT) -> Tensor:
    return torch.randint(3, model.config.vocab_size, (sequences, length), device="cuda")


def call_ms(model: Any, ids: Tensor, tokens: int, **options: Any) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = model.generate(ids, max_new_tokens=tokens, **options)
    torch.cuda.synchronize()
    assert output.shape[1] == PROMPT + tokens
    return 1000 * (time.perf_counter() - start)


def first_token_ms(model: Any, ids: Tensor) -> float:
    return statistics.median(call_ms(model, ids, 1) for _ in range(7))


def token_ms(model: Any, ids: Tensor, steps: int = STEPS, **options: Any) -> float:
    """What one more token adds to a call. The first call is not timed."""
    call_ms(model, ids, 2 + steps, **options)
    long, short = (
        statistics.median(call_ms(model, ids, 2 + count, **options) for _ in range(3)) for count in (steps, 0)
    )
    return (long - short) / steps


def logits_of(model: Any, tokens: Tensor, prompt: int = PROMPT) -> Tensor:
    """Of the prompt and the decode steps, with the model made to choose these tokens."""

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        return scores.scatter(1, tokens[:, ids.shape[1], None], torch.inf)

    options = {"logits_processor": [choose], "return_dict_in_generate": True, "output_logits": True}
    return torch.cat(model.generate(tokens[:, :prompt], max_length=tokens.shape[1], **options).logits)


def extra_memory_mb(model: Any, ids: Tensor) -> float:
    """The most that is allocated while decoding, beyond the weights and the keys and values of the call's tokens."""

    def start_measuring(ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] == PROMPT + 1:
            torch.cuda.reset_peak_memory_stats()
        return scores

    model.to(model.device)  # This drops the decoder's workspace, which then counts.
    before = torch.cuda.memory_allocated()
    model.generate(ids, max_new_tokens=1 + STEPS, logits_processor=[start_measuring])
    layers = transformers.DynamicCache(config=model.config).layers
    positions = sum(min(PROMPT + STEPS, getattr(layer, "sliding_window", PROMPT + STEPS)) for layer in layers)
    cache = positions * len(ids) * model.config.num_key_value_heads * model.config.head_dim * 2 * 2
    return (torch.cuda.max_memory_allocated() - before - cache) / MB


def reading_ms(model: Any) -> float:
    """The weights of a token, at the rate at which the card reads memory."""
    layers = (module for module in model.modules() if hasattr(module, "in_features"))
    nbytes = sum(tensor.nbytes for layer in layers for tensor in (*layer.parameters(), *layer.buffers()))
    return 1000 * nbytes / read_rate(model.device)


def row_of(model: Any, tokens: Tensor, exact: Tensor, steps: int) -> dict[str, Any]:
    one = prompts(model, 1)
    eight = prompts(model, 8)
    first_call = call_ms(model, one, 2 + steps)
    row: dict[str, Any] = {"read": reading_ms(model), "token": token_ms(model, one, steps)}
    row["first token"] = round(first_token_ms(model, one), 1)
    row["two tokens"] = round(statistics.median(call_ms(model, one, 2) for _ in range(3)), 1)
    row["first call, extra"] = round(first_call - call_ms(model, one, 2 + steps))
    row["8 sequences"] = token_ms(model, eight, steps)
    row["error"] = float((logits_of(model, tokens) - exact).norm() / exact.norm())
    return row


def require_as_accurate(error: float, stock_error: float) -> None:
    if not error <= ERROR_BOUND * stock_error:
        raise SystemExit(f"the logits' error is {error}, and stock's {stock_error}")


def fused_row(model: Any, tokens: Tensor, exact: Tensor, stock_error: float) -> dict[str, Any]:
    row = row_of(model, tokens, exact, STEPS)
    row["sampled"] = token_ms(model, prompts(model, 1), **SAMPLING)
    with trace() as calls:
        row["MB besides"] = round(max(extra_memory_mb(model, prompts(model, count)) for count in (1, 8)))
    if reasons := {call.reason for call in calls if call.op == "decode_by_layer"}:
        raise SystemExit(f"the step was not fused: {'; '.join(reasons)}")
    require_as_accurate(row["error"], stock_error)
    return row


def compiled_row(stock: Any) -> dict[str, Any]:
    """On a static cache, `generate` compiles the model and replays it from a graph."""
    return {"token": token_ms(stock, prompts(stock, 1), COMPILED_STEPS, **COMPILED)}


def fp32_logits(stock: Any, tokens: Tensor, prompt: int = PROMPT) -> Tensor:
    """Of the prompt and the decode steps. Each module is widened only while it runs."""

    def cast(dtype: torch.dtype, module: nn.Module, *_: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(dtype)

    hooks = nn.modules.module
    widen, narrow = (functools.partial(cast, dtype) for dtype in (torch.float32, torch.bfloat16))
    with hooks.register_module_forward_pre_hook(widen), hooks.register_module_forward_hook(narrow):
        return stock(tokens[:, :-1], logits_to_keep=tokens.shape[1] - prompt, use_cache=False).logits[0]


def in_groups_of_128(model: Any) -> Any:
    """The table of tokens stays dense, and with it a tied head."""
    return accelerate(model, int4=128, keep="*embed_tokens")


class Contenders:
    """One model's forms. All get weights that int4 holds, so that one fp32 run is the reference for all."""

    def __init__(self, name: str) -> None:
        self.stock = build(name)
        self.int4 = in_groups_of_128(sharing_weights(self.stock))
        for path, module in self.int4.named_modules():
            if isinstance(module, Int4Weight):
                self.stock.get_parameter(path).copy_(module.dequantize())
        self.tokens = prompts(self.stock, 1, PROMPT + 1 + CHECKED_STEPS)
        self.exact = fp32_logits(self.stock, self.tokens)

    def rows(self) -> dict[str, dict[str, Any]]:
        rows = {"stock": row_of(self.stock, self.tokens, self.exact, STOCK_STEPS)}
        for label, model in (("accelerate", accelerate(sharing_weights(self.stock))), ("accelerate, int4", self.int4)):
            rows[label] = fused_row(model, self.tokens, self.exact, rows["stock"]["error"])
        return rows


def show(name: str, rows: dict[str, dict[str, Any]]) -> None:
    header = list(rows["accelerate"])
    for row in rows.values():
        row["error"] = f"{row['error']:.3f}" if "error" in row else ""
    title = f"{name}'s shape, milliseconds, a prompt of {PROMPT}, transformers {transformers.__version__}"
    table(title, ["model", *header], [[label, *(row.get(key, "") for key in header)] for label, row in rows.items()])


def main() -> None:
    for name in MODELS:
        compiled = compiled_row(build(name))
        torch.compiler.reset()
        show(name, Contenders(name).rows() | {"stock, compiled": compiled})
