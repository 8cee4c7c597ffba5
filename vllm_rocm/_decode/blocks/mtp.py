"""What a drafting layer has in front of an ordinary one. The layer predicts the token after the next."""

from typing import NamedTuple

from torch import Tensor

from vllm_rocm._decode.blocks.hyper_connection import StreamNorm, Streams
from vllm_rocm._decode.blocks.projection import Norm, Projection, Residual
from vllm_rocm._ops.gemm.join import joined


class MtpStem(NamedTuple):
    embedding_norm: Norm | None
    hidden_norm: Norm | None
    projection: Projection

    @property
    def widths(self) -> tuple[int, int]:
        """Those of the embeddings and of the hidden states."""
        half = self.projection.linears[0].weight.k // 2
        return half, half

    def __call__(self, embeddings: Tensor, hidden: Tensor) -> Residual:
        """From each token's embedding, and the hidden state from which that token was chosen."""
        parts = Residual(embeddings).normed_by(self.embedding_norm), Residual(hidden).normed_by(self.hidden_norm)
        return Residual(self.projection(joined(parts)))


class StreamsStem(NamedTuple):
    """For a model with hyper-connections. Each stream is a projection of its own hidden state plus the embedding's."""

    embedding_norm: Norm
    hidden_norm: StreamNorm
    of_embeddings: Projection
    of_hidden: Projection

    @property
    def widths(self) -> tuple[int, int]:
        return len(self.embedding_norm.weight), len(self.hidden_norm.weight)

    def __call__(self, embeddings: Tensor, hidden: Tensor) -> Streams:
        by_stream = self.hidden_norm(hidden).view(-1, embeddings.shape[1])
        x = self.of_hidden(by_stream).view(hidden.shape)
        return Streams(self.hidden_norm.stream_count, x, self.of_embeddings(self.embedding_norm(embeddings)))
