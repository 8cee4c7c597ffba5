import itertools

import pytest
import torch

import vllm_rocm
from tests.kernels.gemm.dense_ops import ops_for
from tests.kernels.gemm.plans import ROWS, assert_launched_as_planned, distinct, op_id, plans_of
from tests.support import (
    PRIVATE,
    assert_exact,
    assert_rounded,
    assert_sums,
    before_unmapped_page,
    demanded,
    each_half,
    launching,
    needs_simulator,
    product,
    refused,
)
from vllm_rocm._runtime import cards

SKINNY_GEMM = op_id("skinny_gemm")


@each_half
@pytest.mark.parametrize("every_candidate", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["", "all"])
def test_every_plan_with_tensors_ending_at_an_unmapped_page(backend, guarded_results, dtype, every_candidate):
    shapes = itertools.product((1, 2, 3, 8, 16, 32, 128), ROWS, (8, 576, 1024, 2048, 4096, 14336, 65536))
    candidates = (plans_of("skinny_gemm", backend.arch, dtype, *shape) for shape in shapes)
    ran = set()
    for case in distinct(candidates, every_candidate):
        if "tiled" in case.kernel:
            continue  # test_tiled.py has those.
        n = max(1, case.tokens - 1)
        k = case.k(1024 if case.rows < 16 else 64, 8)
        x, w = (before_unmapped_page(backend.ints(rows, k, dtype=dtype, bound=1)) for rows in (n, case.m))
        bias = before_unmapped_page(backend.ints(case.m, dtype=dtype))
        with launching() as launches:
            y = PRIVATE.dense_gemm(x, w, bias, SKINNY_GEMM, case.plan.choice)
        assert_launched_as_planned(launches, case.plan)
        assert_sums(y, product(x, w, bias))
        ran.add(case.kernel)
    assert ran == {
        k
        for k in demanded(backend.arch, "dot_gemm", "matrix_gemm")
        if f"<{'bf16' if dtype == torch.bfloat16 else 'f16'}," in k
    }


@each_half
@pytest.mark.parametrize("n", [1, 2, 3, 5, 8, 9, 17, 32, 33, 96, 128])
def test_random_data_is_rounded_once(backend, guard, dtype, n):
    x = guard(backend.randn(n, 608, dtype=dtype), pad=8)
    w = guard(backend.randn(44, 608, dtype=dtype), pad=24)
    if backend.flushes_subnormals:
        x[x.abs() < 2**-14] = 0
        w[w.abs() < 2**-14] = 0
    for op in ops_for(backend, dtype, n, 44, 608):
        bias = guard(backend.randn(44, dtype=dtype)) if op.has_bias else None
        with launching():
            assert_rounded(op(x, w, bias), x, w, bias)


@pytest.mark.parametrize("n", [1, 8, 32])
def test_few_rows_with_a_long_k_fill_the_card(n):
    for arch in cards.ARCHS.values():
        plan = plans_of("skinny_gemm", arch, "float16", n, 64, 131072)[0].launches[0]
        assert plan.blocks * plan.splits * 3 >= arch.compute_units, (arch.id, plan)


def test_no_size_meets_a_grid_limit():
    for arch, n in itertools.product(cards.ARCHS.values(), (1, 5, 32)):
        for op in ("skinny_gemm", "LLMM1")[: 1 + (n == 1)]:
            plan = plans_of(op, arch, "float16", n, 2**30, 4096)[0].launches[0]
            x, y, z = plan.grid
            assert x * plan.threads < 2**32 and max(y, z) <= 65535 and x * z >= plan.blocks


def test_a_plan_that_does_not_fit_is_refused(one_backend):
    x = one_backend.ints(1, 64, dtype=torch.float16)
    int4_choice = plans_of("int4_gemm", one_backend.arch, "float16", 1, 64, 128, group_size=128)[0].choice
    for choice in (255, 15 << 8, 15 << 16, int4_choice):
        with refused("does not fit this call"):
            PRIVATE.dense_gemm(x, x, None, SKINNY_GEMM, choice)


@needs_simulator
@pytest.mark.parametrize("n", [1, 16])
def test_the_order_of_waves_changes_no_bit(backend, n):
    x = backend.randn(n, 8192, dtype=torch.float16)
    w = backend.randn(8, 8192, dtype=torch.float16)
    with vllm_rocm.simulate(backend.arch.id, reverse_waves=True):
        reversed_order = [op(x, w) for op in ops_for(backend, torch.float16, n, 8, 8192)]
    for op, y in zip(ops_for(backend, torch.float16, n, 8, 8192), reversed_order, strict=True):
        assert_exact(op(x, w), y)
