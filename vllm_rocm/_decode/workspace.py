"""What a decoder keeps from one call to the next: its traces, and the small tensors that its launches read."""

import torch
from torch import Tensor

from vllm_rocm._decode.forward import Decoder
from vllm_rocm._decode.replay.replayer import Replayer
from vllm_rocm._ops.core.counters import new_counters


class Workspace:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.device = decoder.like.device
        self.token_bytes = decoder.token_bytes()
        self.counters = new_counters(self.device)
        self.prompts = Replayer(self.device, traces_at_once=False)
        self.steps = Replayer(self.device, traces_at_once=True)
        self.commits = Replayer(self.device, traces_at_once=True)  # They read what a step left in its arena.
        self._kept: dict[object, Tensor] = {}

    def kept(self, name: object, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """Memory that stays at its address while its shape does, so that a later call may reuse recorded launches."""
        tensor = self._kept.get(name)
        if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):
            tensor = self._kept[name] = torch.empty(shape, dtype=dtype, device=self.device)
        return tensor
