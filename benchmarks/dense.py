"""`linear` against F.linear and the read limit."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean, median

import torch
import torch.nn.functional as F
from torch import Tensor

import vllm_rocm
from benchmarks.common import DECODE_SHAPES, MB, OTHER_SHAPES, check, check_op, randn, table
from vllm_rocm._ops.gemm.dense import LINEAR
from vllm_rocm._runtime.timing import microseconds, read_limit, rotation

TOKENS = (1, 4, 8, 16, 32)


def against_blas(title: str, shapes: Sequence[tuple[int, int]]) -> None:
    rows: list[list[object]] = []
    limits: list[list[object]] = []
    speedups: dict[int, list[float]] = {n: [] for n in TOKENS}
    for m, k in shapes:
        weights = rotation(randn(m, k))
        limit = read_limit(weights)
        times = {}
        for n in TOKENS:
            x = randn(n, k)
            check_op(LINEAR, x, weights[0], None)
            times[n] = [microseconds(partial(f, x), weights) for f in (vllm_rocm.linear, F.linear)]
            speedups[n].append(times[n][1] / times[n][0])
        rows.append([f"{m} x {k}", limit, *(f"{ours:.1f} / {blas:.1f}" for ours, blas in times.values())])
        if weights[0].nbytes >= 32 * MB:
            limits.append([f"{m} x {k}", f"{limit / times[1][0]:.1%}", f"{limit / gemv_time(m, k):.1%}"])
    rows.append(["speed-up, geometric mean", "", *(f"{geometric_mean(s):.3f}x" for s in speedups.values())])
    rows.append(["speed-up, worst shape", "", *(f"{min(s):.3f}x" for s in speedups.values())])
    table(f"{title}: ours / F.linear, bf16, microseconds", ["m x k", "read", *(f"n = {n}" for n in TOKENS)], rows)
    table(f"{title}: share of the read limit at n = 1", ["m x k", "linear", "gemv_f16_rdna2"], limits)


def gemv_time(m: int, k: int) -> float:
    x = randn(1, k, dtype=torch.float16)
    weights = rotation(randn(m, k, dtype=torch.float16))
    check(torch.ops._rocm_C.gemv_f16_rdna2(x, weights[0], None), x.float() @ weights[0].float().T)
    return microseconds(lambda w: torch.ops._rocm_C.gemv_f16_rdna2(x, w, None), weights)


def host_time() -> None:
    x = randn(1, 1, 576)
    weight = randn(576, 576)

    def per_call(function: Callable[[Tensor, Tensor], Tensor]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(500):
            function(x, weight)
        return (time.perf_counter() - start) / 500 * 1e6

    ours, blas = map(median, zip(*((per_call(vllm_rocm.linear), per_call(F.linear)) for _ in range(21)), strict=True))
    table("Host time of one eager call, microseconds", ["linear", "F.linear", "ratio"], [[ours, blas, ours / blas]])


def main() -> None:
    against_blas("Decode shapes", DECODE_SHAPES)
    against_blas("Other models' shapes", OTHER_SHAPES)
    host_time()
