"""Codes of any width as a stream of bits, lowest first. State dicts hold them so, and so do GPTQ's words."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[..., 8n]` to uint8 `[..., bits * n]`."""
    if bits == 8:
        return codes
    eights = codes.unflatten(-1, (-1, 8))
    words = torch.zeros_like(eights[..., :1], dtype=torch.int64, memory_format=torch.contiguous_format)
    for index in range(8):
        words |= eights[..., index : index + 1].long() << bits * index
    return words.view(torch.uint8)[..., :bits].flatten(-2)


def unpack(data: Tensor, bits: int) -> Tensor:
    """uint8 `[..., bits * n]` to uint8 `[..., 8n]`."""
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        return torch.stack([data >> shift & mask for shift in range(0, 8, bits)], -1).flatten(-2)
    words = F.pad(data.unflatten(-1, (-1, bits)), (0, 8 - bits)).contiguous().view(torch.int64)
    return torch.cat([(words >> bits * index & mask).to(torch.uint8) for index in range(8)], -1).flatten(-2)
