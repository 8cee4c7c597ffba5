"""What the layers of a cache must hold before the decoder takes them over."""

import torch
from torch import Tensor

from vllm_rocm._runtime.errors import UnsupportedError

OTHER_TOKENS = "the cache's layers hold different numbers of tokens"


def require_tensor(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> None:
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, like.device):
        raise UnsupportedError("the cache's tensors are not of this model and this batch")
