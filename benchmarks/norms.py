"""The norms against F.rms_norm, torch.compile and an elementwise pass over the same bytes."""

from collections.abc import Callable
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from torch import Tensor

import vllm_rocm
from benchmarks.common import MB, check_op, randn, table
from vllm_rocm._ops.norm import ADD_NORM, NORM
from vllm_rocm._runtime.timing import microseconds, rotation

SHAPES = ((1, 4096), (32, 4096), *((16384, w) for w in (128, 512, 1536, 2048, 4096)), (32768, 128), (32768, 8192))
OTHER_SHAPES = ((8192, 2880), (8192, 5120), (4096, 7168))


def formula(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def cold(function: Callable[[Tensor], object], xs: list[Tensor]) -> float:
    """Keeps the outputs, so that they rotate too: one that was reused would stay in the cache."""
    kept: list[object] = []
    return microseconds(lambda x: kept.append(function(x)), xs)


def measure(rows: int, width: int) -> tuple[list[object], float]:
    xs = rotation(randn(rows, width))
    weight = randn(width)
    check_op(NORM, xs[0], None, weight, 1e-6, 0.0, 0, False)
    torch.compiler.reset()
    compiled = torch.compile(formula, dynamic=False)
    ours = cold(lambda x: vllm_rocm.rms_norm(x, weight), xs)
    eager = cold(lambda x: F.rms_norm(x, (width,), weight, 1e-6), xs)
    inductor = cold(lambda x: compiled(x, weight), xs)
    limit = cold(torch.neg, xs)
    shares = [f"{limit / ours:.1%}", *two_input_shares(xs, weight)] if xs[0].nbytes >= 32 * MB else ["", "", ""]
    return [f"{rows} x {width}", ours, eager, inductor, limit, f"{eager / ours:.2f}x", *shares], eager / ours


def two_input_shares(xs: list[Tensor], weight: Tensor) -> list[str]:
    sets = [(x, torch.randn_like(x), torch.empty_like(x)) for x in xs]
    x, other, _ = sets[0]
    check_op(NORM, x, other, weight, 1e-6, 0.0, 0, False)
    check_op(ADD_NORM, x, other, weight, 1e-6, 0.0)
    gated = microseconds(lambda s: torch.ops._rocm_C.gated_rms_norm(s[2], s[0], s[1], weight, 1e-6, 0), sets)
    gated_limit = microseconds(lambda s: torch.add(s[0], s[1], out=s[2]), sets)
    fused = microseconds(lambda s: vllm_rocm.fused_add_rms_norm(s[0], s[1], weight), sets)
    # The fused op reads two tensors and writes both back, as one in-place pass over the pair does.
    fused_limit = microseconds(torch.neg_, [torch.stack(s[:2]) for s in sets])
    return [f"{fused_limit / fused:.1%}", f"{gated_limit / gated:.1%}"]


def main() -> None:
    header = ["rows x width", "ours", "F.rms_norm", "torch.compile", "elementwise", "speed-up"]
    header += ["rms_norm, of limit", "fused, of limit", "gated, of limit"]
    for title, shapes in (("Norm shapes", SHAPES), ("Other models' shapes", OTHER_SHAPES)):
        rows, speedups = zip(*(measure(*shape) for shape in shapes), strict=True)
        mean = ["geometric mean", "", "", "", "", f"{geometric_mean(speedups):.3f}x", "", "", ""]
        table(f"{title}: bf16, microseconds", header, [*rows, mean])
