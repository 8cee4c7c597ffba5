"""Flash-Next's hyper-connection against a kernel that only reads its weights, and its n-gram layer."""

from collections.abc import Callable

import torch

from benchmarks.common import check, randn, read_time, table
from vllm_rocm._decode.blocks.hyper_connection import HyperConnection, StreamNorm, Streams
from vllm_rocm._decode.blocks.ngram import NGram
from vllm_rocm._decode.blocks.projection import Projections
from vllm_rocm._ops.core import verify
from vllm_rocm._ops.core.definition import Arguments
from vllm_rocm._ops.deltanet.sequences import packed
from vllm_rocm._ops.gemm.fused_linear import Linear
from vllm_rocm._ops.hyper.connection import HYPER_CONNECTION
from vllm_rocm._ops.hyper.dilated_conv import DILATED_CONV
from vllm_rocm._ops.hyper.ngram_gate import NGRAM_GATE
from vllm_rocm._runtime.timing import copies_for, microseconds
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.spec import DENSE, WeightSpec, choices, int4_spec

STREAMS, WIDTH, RANK = 4, 2560, 320
COLUMNS = STREAMS * WIDTH
FEW_TOKENS = (1, 4, 8, 16, 32)
PROMPTS = (512, 4096)
# Those of `down` and of `up`, whose rows are too short for groups of 128.
FORMATS = {"bf16": (DENSE, DENSE), "int4": (int4_spec(128), int4_spec(64)), "Q8_0": (choices()["q8_0"],) * 2}
BF16 = torch.bfloat16


def copy_of(weight: PackedWeight) -> Linear:
    return Linear(weight._replace(data=weight.data.clone()))


def connections(specs: tuple[WeightSpec, WeightSpec]) -> list[HyperConnection]:
    """Enough copies to keep the weights out of the cache. The norm's weight is small, or the gates would saturate."""
    shapes = (RANK, COLUMNS), (COLUMNS, RANK), (STREAMS, COLUMNS)
    weights = [spec.random(*shape, BF16, "cuda") for spec, shape in zip((*specs, DENSE), shapes, strict=True)]
    norm = StreamNorm(randn(COLUMNS) / 256, 1e-6, 0.0, STREAMS)
    copies = copies_for(sum(weight.data.nbytes for weight in weights))
    return [HyperConnection.of(norm, *map(copy_of, weights)) for _ in range(copies)]


def streams_of(tokens: int) -> Streams:
    return Streams(STREAMS, randn(tokens, COLUMNS), randn(tokens, WIDTH), randn(tokens, STREAMS))


def connection_time(blocks: list[HyperConnection], tokens: int) -> float:
    streams = streams_of(tokens)
    expected = HYPER_CONNECTION.reference(*verify.widened(blocks[0].arguments(streams)))
    mixed, new = blocks[0](streams)
    check(mixed, expected[1])
    check(new.injected(), expected[0])
    return microseconds(lambda block: block(streams), blocks, 7)


def connection_row(name: str) -> list[object]:
    blocks = connections(FORMATS[name])
    nbytes = sum(projection.linears[0].weight.data.nbytes for projection in (blocks[0].down, blocks[0].up))
    times = [connection_time(blocks, tokens) for tokens in FEW_TOKENS]
    return [name, 2 * read_time(nbytes // 2), *times, *(connection_time(blocks[:8], tokens) for tokens in PROMPTS)]


def ngram_row(tokens: int) -> list[object]:
    weights = [int4_spec(128).random(rows, WIDTH, BF16, "cuda") for rows in (COLUMNS, WIDTH)]
    norm = StreamNorm(randn(COLUMNS) / 4, 1e-6, 1.0, STREAMS)
    conv_weight = randn(COLUMNS, 4)
    copies = range(copies_for(sum(weight.data.nbytes for weight in weights)) if tokens <= 32 else 2)
    projections = (Projections.of(list(map(copy_of, weights)), None) for _ in copies)
    blocks = [NGram(each, norm, norm, norm, conv_weight, 3) for each in projections]
    streams, rows, state = streams_of(tokens), randn(tokens, WIDTH) / 64, randn(*blocks[0].state_shape(1))
    sequences = packed([tokens], [0], "cuda")
    key, value, x = randn(tokens, COLUMNS), randn(tokens, WIDTH), streams.injected()
    gate: Arguments = key, value, x, *[norm.weight] * 3, norm.eps, norm.offset
    conv = key, key, x, conv_weight, 3, state, *sequences
    check(NGRAM_GATE(*gate)[1], NGRAM_GATE.reference(*gate)[1])
    check(DILATED_CONV(*conv, True), DILATED_CONV.reference(*conv, True))
    whole = microseconds(lambda block: block(streams, rows, state, *sequences), blocks, 7)
    return [tokens, whole, warm_time(lambda: NGRAM_GATE(*gate)), warm_time(lambda: DILATED_CONV(*conv, False))]


def warm_time(call: Callable[[], object]) -> float:
    return microseconds(lambda _: call(), [None], 7)


def main() -> None:
    header = ["weights", "reading them in two launches", *map(str, (*FEW_TOKENS, *PROMPTS))]
    table("A hyper-connection with its injection, microseconds by tokens", header, list(map(connection_row, FORMATS)))
    header = ["tokens", "the layer in int4", "its gate", "its convolution"]
    table("The n-gram layer from its rows on, microseconds", header, list(map(ngram_row, (1, 4, 4096))))
