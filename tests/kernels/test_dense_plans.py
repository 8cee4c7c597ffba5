import itertools

import pytest
import torch

import vllm_rocm
from tests.kernels.dense_ops import ops_for
from tests.kernels.plans import ROWS, assert_launched_as_planned, demanded, distinct
from tests.support import (
    PRIVATE,
    assert_exact,
    assert_rounded,
    assert_sums,
    before_unmapped_page,
    each_half,
    launching,
    name_of,
    needs_simulator,
    product,
    refused,
)
from vllm_rocm import _cards, _plan

SKINNY_GEMM = _plan.dense_op_number("skinny_gemm")


@each_half
@pytest.mark.parametrize("every_candidate", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["", "all"])
def test_every_plan_with_tensors_ending_at_an_unmapped_page(backend, guarded_results, dtype, every_candidate):
    shapes = itertools.product((1, 2, 3, 8, 16, 32, 128), ROWS, (8, 576, 1024, 2048, 4096, 14336, 65536))
    candidates = (_plan.dense_plans("skinny_gemm", backend.arch, name_of(dtype), *shape) for shape in shapes)
    ran = set()
    for split in distinct(candidates, every_candidate):
        n, k = max(1, split.tokens - 1), split.k(1024 if split.rows < 16 else 64, 8)
        x, w = (before_unmapped_page(backend.ints(rows, k, dtype=dtype, bound=1)) for rows in (n, split.m))
        bias = before_unmapped_page(backend.ints(split.m, dtype=dtype))
        with launching() as launches:
            y = PRIVATE.dense(x, w, bias, SKINNY_GEMM, split.plan.choice)
        assert_launched_as_planned(launches, split.plan)
        assert_sums(y, product(x, w, bias))
        ran.add(split.plan.kernel)
    assert ran == {
        k
        for k in demanded(backend.arch, "dot_gemm", "matrix_gemm")
        if f"<{'bf16' if dtype == torch.bfloat16 else 'f16'}," in k
    }


@each_half
@pytest.mark.parametrize("n", [1, 2, 3, 5, 8, 9, 17, 32, 33, 96, 128])
def test_random_data_is_rounded_once(backend, guard, dtype, n):
    x, w = guard(backend.randn(n, 608, dtype=dtype), pad=8), guard(backend.randn(44, 608, dtype=dtype), pad=24)
    if backend.flushes_subnormals:
        x[x.abs() < 2**-14], w[w.abs() < 2**-14] = 0, 0
    for op in ops_for(backend, dtype, n, 44, 608):
        bias = guard(backend.randn(44, dtype=dtype)) if op.has_bias else None
        with launching():
            assert_rounded(op(x, w, bias), x, w, bias)


@pytest.mark.parametrize("n", [1, 8, 32])
def test_few_rows_with_a_long_k_fill_the_card(n):
    for arch in _cards.ARCHS.values():
        plan = _plan.dense_plans("skinny_gemm", arch, "float16", n, 64, 131072)[0]
        assert plan.blocks * plan.slices * 3 >= arch.compute_units, (arch.id, plan)


def test_no_size_meets_a_grid_limit():
    for arch, n in itertools.product(_cards.ARCHS.values(), (1, 5, 32)):
        for op in ("skinny_gemm", "LLMM1")[: 1 + (n == 1)]:
            plan = _plan.dense_plans(op, arch, "float16", n, 2**30, 4096)[0]
            x, y, z = plan.grid
            assert x * plan.threads < 2**32 and max(y, z) <= 65535 and x * z >= plan.blocks


def test_a_plan_that_does_not_fit_is_refused(one_backend):
    x = one_backend.ints(1, 64, dtype=torch.float16)
    int4_choice = _plan.int4_plans(one_backend.arch, "float16", 1, 64, 128, 128, 16)[0].choice
    for choice in (255, 15 << 8, 15 << 16, int4_choice):
        with refused("does not fit this call"):
            PRIVATE.dense(x, x, None, SKINNY_GEMM, choice)


@needs_simulator
@pytest.mark.parametrize("n", [1, 16])
def test_the_order_of_waves_changes_no_bit(backend, n):
    x, w = backend.randn(n, 8192, dtype=torch.float16), backend.randn(8, 8192, dtype=torch.float16)
    with vllm_rocm.simulate(backend.arch.id, reverse_waves=True):
        reversed_order = [op(x, w) for op in ops_for(backend, torch.float16, n, 8, 8192)]
    for op, y in zip(ops_for(backend, torch.float16, n, 8, 8192), reversed_order, strict=True):
        assert_exact(op(x, w), y)


def test_the_read_limit_reads_every_byte(backend):
    for at in (0, 4099, 19999):
        data = torch.zeros(20000, dtype=torch.int32, device=backend.device)
        witness = data.new_zeros(1)
        data[at] = 0x5EED1E55
        PRIVATE.read_only(before_unmapped_page(data), witness, 2)
        assert witness.item() == 0x5EED1E55
