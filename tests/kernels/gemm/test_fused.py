"""The GEMM's RMSNorm prologue, its parts and its gated epilogue."""

import itertools

import pytest
import torch

from tests.kernels.gemm import weights
from tests.kernels.gemm.plans import Case, assert_launched_as_planned
from tests.support import PRIVATE, assert_sums, demanded, each_half, launching, refused
from vllm_rocm import _plan
from vllm_rocm._ops.core import verify
from vllm_rocm._ops.gemm.fused_linear import FUSED_LINEAR, GELU_TANH, NO_ACTIVATION, SILU, Linear, flattened
from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._weights.packed import PackedWeight, dense

F16 = torch.float16
FORMATS = ("dense", "int4 32", "int4 128", "fp8 group", "mxfp4")


def dense_layer(w):
    return Linear(dense(w))


def exact_part(backend, m, k, dtype, name, guard):
    bias = guard(backend.ints(m, dtype=dtype))
    if name == "dense":
        return Linear(dense(guard(backend.ints(m, k, dtype=dtype), pad=8)), bias)
    format, *tensors = weights.small(name, m, k, backend.device).raw
    return Linear(PackedWeight(format, *(t if t is None else guard(t) for t in tensors)), bias)


def plans(arch, dtype, n, rows, k, name, *, gated, normed):
    if name == "dense":
        problem = _plan.GemmProblem("fused_linear", dtype, n, sum(rows), k)
    else:
        layout = WeightLayout.of(*weights.small(name, sum(rows), k, "cpu").raw[:3])
        problem = layout.problem(layout.traits.fused_op, dtype, n)
    return _plan.gemm_plans(arch, problem.fused([*rows, 0, 0][:3], gated, normed))


def some_plans(arch, dtype, *, gated, normed):
    """For each kernel, its narrowest and its widest workgroup, and the one with the most teams."""
    by_kernel = {}
    for n, name in itertools.product((1, 2, 3, 7) if normed else (1, 2, 3, 7, 13, 19, 27), FORMATS):
        k = 1096 if name == "dense" else 1152
        for plan in plans(arch, dtype, n, [40, 40], k, name, gated=gated, normed=normed):
            by_kernel.setdefault(plan.launches[0].kernel, []).append((Case.of(plan), n, k, name))
    for cases in by_kernel.values():
        orders = (lambda c: -c[0].k_waves * c[0].teams, lambda c: c[0].k_waves, lambda c: c[0].teams)
        yield from dict.fromkeys(max(reversed(cases), key=order) for order in orders[0 if normed else 2 :])


@each_half
def test_every_kernel_with_the_norm(backend, guard, guarded_results, dtype):
    """Each row of x is a power of two times signs, so that its norm is exact."""
    ran = set()
    for case, n, k, name in some_plans(backend.arch, dtype, gated=False, normed=True):
        signs = backend.ints(n, k, dtype=dtype).sign().add(0.5).sign()
        x = guard(signs * 2 ** torch.arange(n, device=backend.device)[:, None], pad=8)
        weight = guard(backend.ints(k, dtype=dtype, bound=1))
        parts = [exact_part(backend, m, k, dtype, name, guard) for m in (case.rows + 3, 1, 9)]
        residual = guard(backend.ints(n, case.rows + 13, dtype=dtype))
        with launching("normed_") as launches:
            y = PRIVATE.fused_linear(x, weight, 0.0, 2.0, NO_ACTIVATION, residual, *flattened(parts), case.plan.choice)
        assert_launched_as_planned(launches, case.plan)
        products = [
            (signs * (weight + 2)).double() @ part.weight.dequantize(torch.float64).T + part.bias for part in parts
        ]
        assert_sums(y, torch.cat(products, 1) + residual)
        ran.add(case.kernel)
    half = "f16" if dtype == F16 else "bf16"
    assert ran == {kernel for kernel in demanded(backend.arch, "normed_") if f"<{half}" in kernel}


@pytest.mark.parametrize("normed", [False, True], ids=["plain", "normed"])
def test_every_kernel_gates(backend, guard, guarded_results, normed):
    cases = {case[0].kernel: case for case in some_plans(backend.arch, F16, gated=True, normed=normed)}
    for activation, (case, n, k, name) in zip(itertools.cycle((SILU, GELU_TANH)), cases.values()):
        x = backend.randn(n, k, dtype=F16) / 64
        norm = backend.randn(k, dtype=F16) / 64 if normed else None
        parts = [exact_part(backend, case.rows + 3, k, F16, name, guard) for _ in range(2)]
        arguments = x, norm, 1e-6, 0.0, activation, None, *flattened(parts)
        with launching(case.kernel):
            y = PRIVATE.fused_linear(*arguments, case.plan.choice)
        assert verify.worst_row_error([y], [FUSED_LINEAR.reference(*arguments)]) <= verify.tolerance(F16)


@pytest.mark.parametrize(("value", "expected"), [(300.0, 64.0), (60000.0, 64.0), (0.0, 0.0)])
def test_squares_in_fp16(one_backend, value, expected):
    x = one_backend.full((1, 64), value, F16)
    ones = one_backend.full((4, 64), 1, F16)
    with launching("normed_"):
        y = FUSED_LINEAR(x, ones[0], 1e-6, 0.0, NO_ACTIVATION, None, *flattened([dense_layer(ones)]))
    assert y.tolist() == [[expected] * 4]


@pytest.mark.parametrize(("n", "k"), [(1, 16384), (32, 512), (1, 16392), (32, 520)])
def test_the_largest_x_that_fits_in_lds_and_the_next(backend, n, k):
    arguments = backend.randn(n, k, dtype=F16), backend.randn(k, dtype=F16), 1e-6, 0.0, NO_ACTIVATION, None
    with launching() as launches:
        error = verify.error_of(FUSED_LINEAR, (*arguments, *flattened([dense_layer(backend.randn(24, k, dtype=F16))])))
    assert error <= verify.tolerance(F16)
    assert len(launches) == (1 if n * k == 16384 else 2)


def test_bad_arguments_are_refused(one_backend):
    def call(*parts, norm=None, activation=NO_ACTIVATION, residual=None):
        PRIVATE.fused_linear(x, norm, 1e-6, 0.0, activation, residual, *flattened(parts), -1)

    x = one_backend.full((2, 64), 1, F16)
    w = one_backend.full((8, 64), 1, F16)
    with refused("expected one to three"):
        PRIVATE.fused_linear(x, None, 0.0, 0.0, NO_ACTIVATION, None, 0, *[None] * 12, -1)
    with refused("same groups and row strides"):
        call(dense_layer(w), dense_layer(w[::2]))
    with refused("two weights of one shape"):
        call(dense_layer(w), dense_layer(w[:4]), activation=SILU)
    with refused("activation is 3"):
        call(dense_layer(w), dense_layer(w), activation=3)
    with refused("norm_weight"):
        call(dense_layer(w), norm=w[0, :32])
    with refused("residual"):
        call(dense_layer(w), residual=x)
