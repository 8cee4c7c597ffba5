"""fp8 and MXFP4 weights at few tokens, against the read limit."""

from collections.abc import Sequence
from statistics import geometric_mean

import torch

from benchmarks.common import DECODE_SHAPES, MB, OTHER_SHAPES, cold_time, randn, read_time, table
from vllm_rocm._ops.gemm.quantized import QUANTIZED_LINEAR
from vllm_rocm._weights.spec import choices, two_level_specs

TOKENS = (1, 8, 32)


def against_the_limit(title: str, shapes: Sequence[tuple[int, int]]) -> None:
    rows: list[list[object]] = []
    for name, spec in choices().items():
        if spec in two_level_specs():
            continue
        shares = []
        for m, k in shapes:
            weight = spec.random(m, k, torch.bfloat16, "cuda")
            nbytes = weight.data.nbytes
            limit = read_time(nbytes)
            times = [cold_time(QUANTIZED_LINEAR, (randn(n, k), *weight.operands, False, None)) for n in TOKENS]
            shares += [limit / times[0]] * (nbytes >= 25 * MB)
            rows.append([name, f"{m} x {k}", *(f"{time:.1f}" for time in times), f"{limit / times[0]:.0%}"])
        rows.append([name, "geometric mean from 25 MB", *[""] * len(TOKENS), f"{geometric_mean(shares):.1%}"])
    header = ["weights", "m x k", *(f"n = {n}" for n in TOKENS), "of the read limit at n = 1"]
    table(f"{title}: bf16, microseconds", header, rows)


def main() -> None:
    against_the_limit("Decode shapes", DECODE_SHAPES)
    against_the_limit("Other models' shapes", OTHER_SHAPES)
