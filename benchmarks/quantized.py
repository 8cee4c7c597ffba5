"""`int4_linear` and wvSplitKQ against torch's kernels and the read limit."""

from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor

from benchmarks.common import DECODE_SHAPES, MB, OTHER_SHAPES, check, check_op, cold_time, randn, read_time, table
from vllm_rocm import Int4Weight, int4_linear
from vllm_rocm._ops.gemm.fp8 import FP8_GEMM
from vllm_rocm._ops.gemm.quantized import QUANTIZED_LINEAR
from vllm_rocm._runtime.timing import copies_for, microseconds, read_limit, rotation
from vllm_rocm._weights.nibbles import EVEN_FIRST, unpack, unpack_zeros
from vllm_rocm._weights.row_major import RowMajorWeight

TOKENS = (1, 4, 16)


def nbytes(weight: Int4Weight) -> int:
    return weight._packed().data.nbytes


def our_times(weight: Int4Weight, xs: Sequence[Tensor]) -> list[float]:
    return [cold_time(QUANTIZED_LINEAR, (x, *weight._packed().operands, False, None)) for x in xs]


def vllm_op_times(weight: Int4Weight, xs: Sequence[Tensor]) -> list[float]:
    """Of `wvSplitK_int4_g`, which takes the weight row by row."""
    copies = [weight._row_major() for _ in range(copies_for(nbytes(weight)))]

    def call(x: Tensor, rows: RowMajorWeight) -> Tensor:
        return torch.ops._rocm_C.wvSplitK_int4_g(rows.codes, x, rows.scales, rows.zeros, None, 1, weight.group_size)

    check(call(xs[0], copies[0]), int4_linear(xs[0], weight))
    return [microseconds(partial(call, x), copies) for x in xs]


def torch_times(weight: Int4Weight, xs: Sequence[Tensor]) -> list[float]:
    """torch's kernel computes (q - 8) * scale + offset."""
    _, codes, scales, zeros, _ = weight._row_major()
    assert zeros is not None
    q = unpack(codes, EVEN_FIRST)
    packed = torch._convert_weight_to_int4pack(q[:, ::2] << 4 | q[:, 1::2], 8)
    offsets = (8 - unpack_zeros(zeros, len(q)).float()) * scales
    groups = torch.stack([scales, offsets.bfloat16()], -1).transpose(0, 1).contiguous()
    copies = [(packed.clone(), groups.clone()) for _ in range(copies_for(nbytes(weight)))]

    def call(x: Tensor, tensors: tuple[Tensor, Tensor]) -> Tensor:
        return torch._weight_int4pack_mm(x, tensors[0], weight.group_size, tensors[1])

    check(call(xs[0], copies[0]), int4_linear(xs[0], weight), 2e-2)
    return [microseconds(partial(call, x), copies) for x in xs]


def int4(title: str, shapes: Sequence[tuple[int, int]]) -> None:
    rows: list[list[object]] = []
    speedups = []
    slowdowns = []
    by_rows = []
    shares = []
    for m, k in shapes:
        dense = randn(m, k)
        xs = [randn(n, k) for n in TOKENS]
        weight = Int4Weight.from_float(dense, 128)
        ours = our_times(weight, xs)
        theirs = torch_times(weight, xs)
        small_groups = our_times(Int4Weight.from_float(dense, 32), xs)
        limit = read_time(nbytes(weight))
        speedups.append([b / a for a, b in zip(ours, theirs, strict=True)])
        slowdowns.append([b / a for a, b in zip(ours, small_groups, strict=True)])
        by_rows.append([b / a for a, b in zip(ours, vllm_op_times(weight, xs), strict=True)])
        shares += [limit / ours[0]] * (m * k / 2 >= 25 * MB)
        pairs = (f"{a:.1f} / {b:.1f}" for a, b in zip(ours, theirs, strict=True))
        rows.append([f"{m} x {k}", limit, *pairs])
    means = [f"{geometric_mean(column):.3f}x" for column in zip(*speedups, strict=True)]
    rows.append(["geometric mean", f"{geometric_mean(shares):.1%} from 25 MB", *means])
    counts = [f"n = {n}" for n in TOKENS]
    heading = f"{title}: int4_linear / torch._weight_int4pack_mm, bf16, groups of 128, microseconds"
    table(heading, ["m x k", "read", *counts], rows)
    rows = []
    for name, ratios in (("groups of 32", slowdowns), ("wvSplitK_int4_g", by_rows)):
        rows.append([name, *(f"{geometric_mean(each):.2f} ({max(each):.2f})" for each in zip(*ratios, strict=True))])
    table(f"{title}: the time over that above, as a geometric mean and on the worst shape", ["", *counts], rows)


def fp8_row(m: int, k: int) -> list[object]:
    weights = rotation(randn(m, k).to(torch.float8_e4m3fn))
    x = randn(1, k).to(torch.float8_e4m3fn)
    out = randn(1, m)
    one = torch.ones((), device="cuda")

    def ours(w: Tensor) -> None:
        torch.ops._rocm_C.wvSplitKQ(w, x, None, out, one, one, 1)

    check_op(FP8_GEMM, x, weights[0], out, one, one)
    time = microseconds(ours, weights)
    limit = read_limit(weights)
    theirs = microseconds(lambda w: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16), weights)
    return [f"{m} x {k}", limit, time, theirs, f"{limit / time:.1%}" if m * k >= 32 * MB else ""]


def main() -> None:
    int4("Decode shapes", DECODE_SHAPES)
    int4("Other models' shapes", [shape for shape in OTHER_SHAPES if shape[1] % 128 == 0])
    header = ["m x k", "read", "wvSplitKQ", "torch._scaled_mm", "of limit"]
    table("wvSplitKQ at n = 1, microseconds", header, [fp8_row(*shape) for shape in DECODE_SHAPES])
