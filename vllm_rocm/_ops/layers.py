"""A model's layers as sizes. Each op says which call, if any, a layer makes of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_SIZE = 2**30
FLOAT_FORMATS = ("fp8", "fp8-block", "mxfp4")  # Plain fp8 has a scale for each row, or one for all.


@dataclass(frozen=True)
class LinearLayer:
    name: str
    m: int
    k: int
    bias: bool = False
    int4_group: int = 0  # Zero unless the weights are int4.
    float_format: str = ""  # One of FLOAT_FORMATS, or empty.

    @property
    def shape(self) -> str:
        return f"{self.m} x {self.k}{_format_name(self.int4_group, self.float_format)}"


@dataclass(frozen=True)
class NormLayer:
    name: str
    width: int
    gated: bool = False

    @property
    def shape(self) -> str:
        return f"{self.width}, gated" if self.gated else str(self.width)


@dataclass(frozen=True)
class AttentionLayer:
    """Attention over one sequence of `context` keys."""

    name: str
    q_heads: int
    kv_heads: int
    head: int
    context: int
    value_head: int = 0  # Zero when it is the keys'.
    is_latent: bool = False  # The values are the start of the keys.

    @property
    def shape(self) -> str:
        values = f", values of {self.value_head}" if self.value_head else ""
        return f"{self.q_heads}/{self.kv_heads} heads of {self.head}{values}"


@dataclass(frozen=True)
class ExpertsLayer:
    """A gated MLP for each expert, from `hidden` features through `width` and back."""

    name: str
    experts: int
    top_k: int
    hidden: int
    width: int
    gate_up: tuple[int, str] = (0, "")  # Each has a LinearLayer's `int4_group` and `float_format`.
    down: tuple[int, str] = (0, "")

    @property
    def shape(self) -> str:
        gate_up, down = (_format_name(*storage) for storage in (self.gate_up, self.down))
        down = "" if down == gate_up else f", down {down.removeprefix(', ') or 'dense'}"
        return f"{self.top_k} of {self.experts} x {self.width} x {self.hidden}{gate_up}{down}"


@dataclass(frozen=True)
class DeltaNetLayer:
    """Gated DeltaNet's convolution and recurrence, over one sequence."""

    name: str
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def shape(self) -> str:
        return f"{self.key_heads}/{self.value_heads} heads of {self.key_size}, values of {self.value_size}"


Layer = LinearLayer | NormLayer | AttentionLayer | ExpertsLayer | DeltaNetLayer


def _format_name(int4_group: int, float_format: str) -> str:
    detail = f"groups of {int4_group}" if int4_group else float_format
    return f", {detail}" if detail else ""


def random(*shape: int, dtype: torch.dtype, device: str = "cpu") -> Tensor:
    """Normal values, in any float dtype. On the meta device it costs nothing, whatever the size."""
    if device == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.randn(shape, dtype=dtype if dtype.itemsize > 1 else None, device=device).to(dtype)
