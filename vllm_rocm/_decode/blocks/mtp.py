"""What an MTP layer has in front of an ordinary one. The layer predicts the token after the next."""

from typing import NamedTuple

from torch import Tensor

from vllm_rocm._decode.blocks.projection import Norm, Projection
from vllm_rocm._ops.gemm.join import joined


class MtpStem(NamedTuple):
    embedding_norm: Norm
    hidden_norm: Norm
    projection: Projection

    def __call__(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """From each token's embedding, and the hidden state from which that token was chosen."""
        return self.projection(joined([self.embedding_norm(embeddings), self.hidden_norm(hidden)]))
