"""Products of more than 32 tokens, against F.linear on the dense bf16 weight."""

from collections.abc import Sequence
from functools import cache, partial
from statistics import geometric_mean

import torch
import torch.nn.functional as F

from benchmarks.common import DECODE_SHAPES, OTHER_SHAPES, check, cold_time, randn, table
from vllm_rocm._ops.gemm.quantized import QUANTIZED_LINEAR
from vllm_rocm._runtime.timing import microseconds, rotation
from vllm_rocm._weights.fp8 import FP8_BY_BLOCK
from vllm_rocm._weights.mxfp4 import MXFP4_SPEC
from vllm_rocm._weights.spec import WeightSpec, int4_spec

TOKENS = (33, 64, 128, 512, 2048)
# After these counts a plan gains a tile or a chunk of tokens, or gives way to the BLAS.
STEPS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 196)
# The format, the dtype of its scales, and that of x.
WEIGHTS: dict[str, tuple[WeightSpec, torch.dtype, torch.dtype]] = {
    "int4, fp16 scales": (int4_spec(128), torch.float16, torch.bfloat16),
    "int4, bf16 scales": (int4_spec(128), torch.bfloat16, torch.bfloat16),
    "int4, fp16 x": (int4_spec(128), torch.float16, torch.float16),
    "int4, groups of 32": (int4_spec(32), torch.float16, torch.bfloat16),
    "fp8 blocks": (FP8_BY_BLOCK, torch.float32, torch.bfloat16),
    "MXFP4": (MXFP4_SPEC, torch.uint8, torch.bfloat16),
}


@cache
def blas_time(n: int, m: int, k: int) -> float:
    return microseconds(partial(F.linear, randn(n, k)), rotation(randn(m, k)))


@cache
def our_time(label: str, n: int, m: int, k: int) -> float:
    spec, scale_dtype, dtype = WEIGHTS[label]
    weight = spec.random(m, k, scale_dtype, "cuda")
    return cold_time(QUANTIZED_LINEAR, (randn(n, k, dtype=dtype), *weight.operands, False, None))


def dense_time(n: int, m: int, k: int) -> float:
    x = randn(n, k)
    weights = rotation(randn(m, k))
    check(torch.ops._rocm_C.wvSplitKrc(x, weights[0], None, 1), x.float() @ weights[0].float().T)
    return microseconds(lambda w: torch.ops._rocm_C.wvSplitKrc(x, w, None, 1), weights)


def summary(speedups: Sequence[float]) -> str:
    return f"{geometric_mean(speedups):.2f} ({min(speedups):.2f})"


def against_blas(title: str, shapes: Sequence[tuple[int, int]]) -> None:
    rows: list[list[object]] = []
    worst_steps: list[list[object]] = []
    for label in WEIGHTS:
        cells = [summary([blas_time(n, *shape) / our_time(label, n, *shape) for shape in shapes]) for n in TOKENS]
        steps = [
            (our_time(label, n + 1, *shape) / our_time(label, n, *shape), n, shape) for n in STEPS for shape in shapes
        ]
        ratio, n, (m, k) = max(steps)
        rows.append([label, *cells])
        worst_steps.append([label, ratio, n, f"{m} x {k}"])
    dense = [summary([blas_time(n, *shape) / dense_time(n, *shape) for shape in shapes]) for n in TOKENS[:3]]
    rows.append(["dense `wvSplitKrc`", *dense, "", ""])
    header = ["Weights", *(f"n = {n}" for n in TOKENS)]
    table(f"{title}: speed over F.linear, as a geometric mean and on the worst shape", header, rows)
    header = ["Weights", "Factor", "After n", "m x k"]
    table(f"{title}: the most that one more token multiplies the time by", header, worst_steps)


def main() -> None:
    against_blas("Decode shapes", DECODE_SHAPES)
    against_blas("Other models' shapes", [shape for shape in OTHER_SHAPES if shape[1] % 128 == 0])
