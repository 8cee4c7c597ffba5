"""A layer's tensors as GPTQ lays them out, with the input features first."""

import math
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.checkpoint.methods import scheme_of
from vllm_rocm._transformers.checkpoint.methods.integers import words_for
from vllm_rocm._transformers.checkpoint.methods.layouts import Layout

NAMES = ("qweight", "qzeros", "scales")


class GptqFormat(NamedTuple):
    settings: dict[str, Any]  # The checkpoint's `quantization_config`, which says how it stores zero points.
    bits: int
    group_size: int

    @property
    def checkpoint(self) -> str:
        """The kind in `checks/checkpoints.py` that is loaded in the same way."""
        return f"gptq{self.bits}_with_zeros"

    def layout(self) -> Layout:
        return scheme_of(self.settings).layouts[0]

    def held_group_size(self, k: int) -> int:
        """Groups are split until they divide a rank's share of a row, which is k."""
        return math.gcd(self.group_size, k) if self.group_size > 0 else k

    def why_not_in_words(self, *sizes: int) -> str | None:
        """For the sizes at which ranks, experts or the parts of a merged layer meet."""
        ragged = (size for size in sizes if size * self.bits % 32)
        return next((f"{size} values of {self.bits} bits end inside a word" for size in ragged), None)

    def blanks(self, m: int, k: int, dtype: torch.dtype, *experts: int) -> dict[str, Tensor]:
        groups = k // self.held_group_size(k)
        return {
            "qweight": torch.empty(*experts, words_for(k, self.bits), m, dtype=torch.int32),
            "qzeros": torch.empty(*experts, groups, words_for(m, self.bits), dtype=torch.int32),
            "scales": torch.empty(*experts, groups, m, dtype=dtype),
        }

    def in_held_groups(self, name: str, tensor: Tensor, k: int, whole_k: int) -> Tensor:
        """A checkpoint's tensor, ready to be shared out. vLLM's loaders would take a smaller one without a word."""
        size = self.group_size if self.group_size > 0 else whole_k
        rows = words_for(whole_k, self.bits) if name == "qweight" else -(-whole_k // size)
        if len(tensor) != rows:
            raise ValueError(
                f"{name} is {list(tensor.shape)}; expected {rows} rows, for {whole_k} inputs of {self.bits} bits in "
                f"groups of {size}"
            )
        if name == "qweight":
            return tensor
        return tensor[torch.arange(0, whole_k, self.held_group_size(k), device=tensor.device) // size]

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(
            f"vLLM has no kernel for GPTQ's layers of {self.bits} bits{' with zero points' * (self.bits > 3)}, and "
            f"vllm_rocm can't take this one: {reason}."
        )
