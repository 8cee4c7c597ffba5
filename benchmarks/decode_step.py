"""A whole decode step of a Llama-3-8B-shaped model with random weights, against stock transformers."""

import copy
import functools
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.common import check, table
from vllm_rocm import Int4Weight, accelerate, trace
from vllm_rocm._runtime.timing import microseconds

CONTEXT = 1024
SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
ERROR_BOUND = 1.5


class Step:
    """Decodes the token after CONTEXT others, again and again."""

    def __init__(self, model: Any, tokens: Tensor) -> None:
        self.model = model
        self.token = tokens[:, CONTEXT:]
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=CONTEXT + 64)
        model(tokens[:, :CONTEXT], past_key_values=self.cache, logits_to_keep=1)
        # As views of one tensor, the layers' lengths rewind in one launch.
        self.lengths = tokens.new_full((len(self.cache.layers),), CONTEXT)
        for layer, length in zip(self.cache.layers, self.lengths, strict=True):
            layer.cumulative_length = length

    def __call__(self, _: object = None) -> Tensor:
        self.lengths.fill_(CONTEXT)
        self.logits = self.model(self.token, past_key_values=self.cache).logits[0, 0]
        return self.logits

    def measure(self, exact: Tensor) -> tuple[float, float]:
        """Milliseconds, and the relative error of the logits that the last replay left."""
        milliseconds = microseconds(self, [None], 7) / 1000
        return milliseconds, float((self.logits.float() - exact).norm() / exact.norm())


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def fp32_logits(model: Any, tokens: Tensor) -> Tensor:
    return copy.deepcopy(model).float()(tokens, logits_to_keep=1, use_cache=False).logits[0, 0]


def compile_layers(step: Step) -> None:
    """Each layer gets a cache of its own and the index 0, so that one compilation serves them all."""

    def with_cache(forward: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **{name: cache if value is step.cache else value for name, value in kwargs.items()})

    for layer, held in zip(step.model.model.layers, step.cache.layers, strict=True):
        own = copy.copy(step.cache)
        own.layers = [held]
        layer.self_attn.layer_idx = 0
        layer.forward = functools.partial(with_cache, torch.compile(layer.forward, fullgraph=True, dynamic=False), own)


def ours(model: Any, tokens: Tensor, exact: Tensor, stock_error: float) -> tuple[float, float]:
    step = Step(model, tokens)
    with trace() as calls:
        check(step(), exact, ERROR_BOUND * stock_error)
    if reasons := {call.reason for call in calls if call.op == "torch"}:
        print(f"Some calls went to torch: {'; '.join(sorted(reasons))}")
    result = step.measure(exact)
    check(step.logits, exact, ERROR_BOUND * stock_error)
    return result


def main() -> None:
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**SHAPE)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        tokens = torch.randint(config.vocab_size, (1, CONTEXT + 1))
    stock.eval().requires_grad_(False)
    # All sides get weights that int4 holds, so that one fp32 run is the reference for all.
    int4 = accelerate(sharing_weights(stock), int4=True)
    for name, module in int4.named_modules():
        if isinstance(module, Int4Weight):
            stock.get_parameter(name).copy_(module.dequantize())
    exact = fp32_logits(stock, tokens)

    baseline, stock_error = Step(stock, tokens).measure(exact)
    results = {"stock": (baseline, stock_error)}
    results["accelerate"] = ours(accelerate(sharing_weights(stock)), tokens, exact, stock_error)
    results["accelerate, int4"] = ours(int4, tokens, exact, stock_error)
    compiled = Step(sharing_weights(stock), tokens)
    compile_layers(compiled)
    results["stock, each layer under torch.compile"] = compiled.measure(exact)
    check(compiled.logits, exact, ERROR_BOUND * stock_error)

    rows = [[name, time, f"{baseline / time:.2f}x", f"{error:.4f}"] for name, (time, error) in results.items()]
    title = f"Decode step, Llama-3-8B's shape, bf16, {CONTEXT} tokens cached, transformers {transformers.__version__}"
    table(title, ["model", "milliseconds", "over stock", "logits' error against fp32"], rows)
