"""The cache of a layer with latent attention. One row holds a token's latent, and then the rotated part of its key."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_rocm._decode.cache.paged import PagedCache


class LatentCache(PagedCache):
    """transformers holds the latents as keys, and the rotated parts as values."""

    def __init__(self, like: Tensor, sequences: int, latent: int, rotated: int) -> None:
        super().__init__(like, sequences, 1, [latent + rotated])
        self.heads = (1, latent), (1, rotated)
        self._latent = latent

    def operands(self) -> Sequence[Tensor]:
        (rows,) = self.buffers
        return rows, rows[..., : self._latent]

    def read(self) -> Sequence[Tensor]:
        (rows,) = super().read()
        return rows.tensor_split([self._latent], 3)

    def fill(self, tensors: Sequence[Tensor], length: int, places: int) -> None:
        super().fill([torch.cat(list(tensors), 3)], length, places)
