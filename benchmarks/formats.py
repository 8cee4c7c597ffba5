"""fp8 and MXFP4 weights at few tokens, against the read limit."""

from collections.abc import Sequence
from statistics import geometric_mean

import torch

from benchmarks.common import DECODE_SHAPES, MB, OTHER_SHAPES, cold_time, randn, table
from vllm_rocm._ops.gemm.quantized import QUANTIZED_LINEAR
from vllm_rocm._runtime.timing import read_limit, rotation
from vllm_rocm._weights.spec import choices

TOKENS = (1, 8, 32)


def against_the_limit(title: str, shapes: Sequence[tuple[int, int]]) -> None:
    rows: list[list[object]] = []
    shares: dict[str, list[float]] = {name: [] for name in choices()}
    for m, k in shapes:
        rows.append([f"{m} x {k}"])
        for name, spec in choices().items():
            weight = spec.random(m, k, torch.bfloat16, "cuda")
            nbytes = weight.codes.nbytes + weight.scales.nbytes
            limit = read_limit(rotation(torch.ones(nbytes // 16 * 16, dtype=torch.uint8, device="cuda")))
            times = [cold_time(QUANTIZED_LINEAR, (randn(n, k), *weight.operands, False, None)) for n in TOKENS]
            shares[name] += [limit / times[0]] * (nbytes >= 25 * MB)
            rows[-1].append(" / ".join(f"{time:.1f}" for time in times) + f", {limit / times[0]:.0%}")
    rows.append(["geometric mean from 25 MB", *(f"{geometric_mean(column):.1%}" for column in shares.values())])
    heading = f"{title}: bf16, microseconds at 1 / 8 / 32 tokens, and one token's share of the read limit"
    table(heading, ["m x k", *choices()], rows)


def main() -> None:
    against_the_limit("Decode shapes", DECODE_SHAPES)
    against_the_limit("Other models' shapes", OTHER_SHAPES)
