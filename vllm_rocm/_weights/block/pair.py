"""Experts whose gates and ups differ in type, so that no one weight can hold both."""

import torch
from torch import Tensor

from vllm_rocm._pickles import pickled_as
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.reads_as_tensor import ReadsAsTensor


@pickled_as("GateAndUp")
class GateAndUp(ReadsAsTensor):
    """It stands for `[experts * 2I, H]`, each expert's gate rows first. `gate` and `up` are `[experts * I, H]`."""

    def __init__(self, gate: QuantizedWeight, up: QuantizedWeight, experts: int) -> None:
        super().__init__()
        if gate.shape != up.shape or gate.shape[0] % experts:
            raise ValueError(
                f"gate is {list(gate.shape)} and up {list(up.shape)}; expected one shape of {experts} experts"
            )
        self.gate = gate
        self.up = up
        self.experts = experts

    @property
    def shape(self) -> torch.Size:
        m, k = self.gate.shape
        return torch.Size((2 * m, k))

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def device(self) -> torch.device:
        return self.gate.device

    def dequantize(self) -> Tensor:
        return self._dense(None)

    def _dense(self, dtype: torch.dtype | None) -> Tensor:
        halves = [part._dense(dtype or self.dtype).unflatten(0, (self.experts, -1)) for part in (self.gate, self.up)]
        return torch.cat(halves, 1).flatten(0, 1)
