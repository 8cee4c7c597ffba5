"""Runs a transformers model for `generate`, and accounts for its calls."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from vllm_rocm import Int4Weight, Route, accelerate, load_quantized, trace
from vllm_rocm._cli.common import Backend
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._transformers.checkpoints import skeleton
from vllm_rocm._transformers.folders import is_quantized, read_config


@dataclass
class Report:
    place: str
    text: str
    new_tokens: int
    tokens_per_second: float | None  # Of the decode steps.
    prefill_calls: dict[str, int]
    decode_calls: dict[str, int]
    fallbacks: dict[str, int]
    logit_error: dict[str, float] | None


class _Progress(transformers.TextStreamer):
    """Streams the text, and notes the time and the count of calls at each token."""

    def __init__(self, tokenizer: Any, calls: list[Route], prints: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.calls = calls
        self.prints = prints
        self.marks: list[tuple[float, int]] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.marks.append((time.perf_counter(), len(self.calls)))
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.prints:
            super().on_finalized_text(text, stream_end)


class Session:
    def __init__(self, name: str, prompt: str, dtype: torch.dtype, device: str, int4: bool) -> None:
        transformers.utils.logging.disable_progress_bar()
        self.name = name
        self.dtype = dtype
        self.device = device
        self.quantized = is_quantized(Path(name))
        if self.quantized and int4:
            raise ValueError("its weights are quantized already; leave out --int4")
        self.model = load_quantized(name, dtype, device) if self.quantized else accelerate(self._load(dtype), int4)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=self.model.config)
        if self.tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            ids = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        else:
            ids = self.tokenizer(prompt)["input_ids"]
        if not ids:
            raise ValueError("the prompt has no tokens")
        self.prompt = torch.tensor([ids], device=device)

    def _load(self, dtype: torch.dtype) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype).to(self.device).eval()

    def _stock(self, dtype: torch.dtype) -> Any:
        """The same weights, int4 ones dequantized, in a model that uses none of our kernels."""
        weights = {
            name: module._tensors().dequantize(dtype)
            for name, module in self.model.named_modules()
            if isinstance(module, Int4Weight)
        }
        if self.quantized:  # transformers can't read these folders without other libraries.
            stock = skeleton(read_config(Path(self.name))[0], dtype, torch.device(self.device))
            ours = self.model.state_dict()
            weights |= {name: ours[name].to(t.dtype) for name, t in stock.state_dict().items() if name not in weights}
        else:
            stock = self._load(dtype)
        stock.load_state_dict(weights, strict=self.quantized, assign=True)
        return stock

    @torch.no_grad()
    def run(self, backend: Backend, max_new_tokens: int, *, verify: bool, stream: bool) -> Report:
        with backend.entered(), trace() as calls:
            progress = _Progress(self.tokenizer, calls, stream)
            output = self.model.generate(
                self.prompt,
                attention_mask=torch.ones_like(self.prompt),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                streamer=progress,
                output_logits=verify,
                return_dict_in_generate=True,
            )
        new = output.sequences[0, self.prompt.shape[1] :]
        (start, prefill_end) = progress.marks[0]
        (end, _) = progress.marks[-1]
        return Report(
            place=backend.label,
            text=self.tokenizer.decode(new, skip_special_tokens=True),
            new_tokens=len(new),
            tokens_per_second=(len(new) - 1) / (end - start) if len(new) > 1 else None,
            prefill_calls=dict(Counter(call.op for call in calls[:prefill_end])),
            decode_calls=dict(Counter(call.op for call in calls[prefill_end:])),
            fallbacks=dict(Counter(call.reason for call in calls if call.op == TORCH)),
            logit_error=self._errors(output.sequences, torch.cat(output.logits)) if verify else None,
        )

    def _errors(self, tokens: Tensor, ours: Tensor) -> dict[str, float]:
        """Every model is fed the same tokens, so that a different choice of word can't hide or inflate an error."""
        exact, stock = (
            self._stock(dtype)(tokens[:, :-1]).logits[0, -len(ours) :] for dtype in (torch.float32, self.dtype)
        )
        return {
            name: float((got.float() - exact).square().mean().sqrt())
            for name, got in (("ours", ours), ("stock", stock))
        }
