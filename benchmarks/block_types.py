"""Each type of BlockWeight at few tokens, against the read limit."""

from collections.abc import Sequence
from statistics import geometric_mean

import torch

from benchmarks.common import DECODE_SHAPES, MB, OTHER_SHAPES, cold_time, randn, read_time, table
from vllm_rocm._ops.gemm.quantized import QUANTIZED_LINEAR
from vllm_rocm._weights.spec import WeightSpec, two_level_specs

TOKENS = (1, 8, 32)
TIMED_SHAPE = (28672, 4096)


def time_of(spec: WeightSpec, n: int, m: int, k: int) -> float:
    weight = spec.random(m, k, torch.bfloat16, "cuda")
    return cold_time(QUANTIZED_LINEAR, (randn(n, k), *weight.operands, False, None))


def share_of_the_limit(spec: WeightSpec, shapes: Sequence[tuple[int, int]]) -> str:
    large = [shape for shape in shapes if shape[1] % 128 == 0 and spec.nbytes(*shape) >= 25 * MB]
    shares = [read_time(spec.nbytes(*shape)) / time_of(spec, 1, *shape) for shape in large]
    return f"{geometric_mean(shares):.0%}" if shares else ""


def main() -> None:
    rows = [
        [
            spec.choice,
            *(share_of_the_limit(spec, shapes) for shapes in (DECODE_SHAPES, OTHER_SHAPES)),
            *(f"{time_of(spec, n, *TIMED_SHAPE):.1f}" for n in TOKENS),
        ]
        for spec in two_level_specs()
    ]
    header = ["type", "decode shapes", "other models'", *(f"n = {n}" for n in TOKENS)]
    table(f"bf16: the share of the read limit at n = 1 from 25 MB, and microseconds for {TIMED_SHAPE}", header, rows)
