import random

import pytest
import torch

from tests.support import HALVES, OPS, assert_rounded, assert_sums, each_half, launching, product, refused

ROWS_PER_BLOCK = (2, 4, 8, 16)
SWEEP = [(k, rows, dtype) for k in range(8, 8193, 8) for rows in ROWS_PER_BLOCK for dtype in HALVES]


@each_half
@pytest.mark.parametrize("rows", ROWS_PER_BLOCK)
@pytest.mark.parametrize("k", [4096, 4104, 4352, 5120, 6144, 7168, 8192])
@pytest.mark.differs_by_wave
def test_zeros_and_ones(backend, k, rows, dtype):
    # Sparse enough that every sum is exact in bf16, and the last wave always contributes.
    w = (torch.rand(32, k, device=backend.device) < 1 / 32).to(dtype)
    x = (torch.rand(1, k, device=backend.device) < 1 / 2).to(dtype)
    w[:, -8:] = 1
    x[:, -8:] = 1
    with launching("LLGemm1_kernel") as launches:
        y = OPS.LLMM1(w, x, rows)
    assert launches[0].kernel.endswith(f", {rows}>")
    assert launches[0].threads == -(-k // 8 // backend.arch.wave) * backend.arch.wave
    assert_sums(y, product(x, w))


def _check_random(backend, cases):
    for k, rows, dtype in cases:
        x = backend.randn(1, k, dtype=dtype)
        w = backend.randn(rows + 1, k, dtype=dtype)
        if backend.flushes_subnormals:
            x[x.abs() < 2**-14] = 0
            w[w.abs() < 2**-14] = 0
        with launching("LLGemm1_kernel"):
            assert_rounded(OPS.LLMM1(w, x, rows), x, w)


def test_random_data(backend):
    _check_random(backend, SWEEP if backend.device == "cuda" else random.Random(backend.arch.id).sample(SWEEP, 128))


@pytest.mark.slow
def test_random_data_at_every_k(backend):
    assert len(SWEEP) == 8192
    _check_random(backend, SWEEP)


@each_half
@pytest.mark.parametrize("k", [4104, 4352, 8192, 8200, 24584])
@pytest.mark.differs_by_wave
def test_waves_16_to_31_are_not_lost(backend, guard, k, dtype):
    x = backend.full((1, k), 0, dtype)
    x[:, -8:] = 1
    with launching("LLGemm1_kernel"):
        assert OPS.LLMM1(guard(backend.full((4, k), 1, dtype)), guard(x), 4).tolist() == [[8] * 4]


@pytest.mark.parametrize("rows", [-1, 0, 1, 3, 32, 2**40])
def test_other_rows_per_block_act_as_4(one_backend, rows):
    x = one_backend.ints(1, 64, dtype=torch.float16)
    w = one_backend.ints(7, 64, dtype=torch.float16)
    with launching("LLGemm1_kernel<f16, 4>"):
        assert_sums(OPS.LLMM1(w, x, rows), product(x, w))


@pytest.mark.parametrize("n", [0, 2])
def test_takes_one_token(one_backend, n):
    with refused(f"LLMM1: in_b has n = {n} tokens; expected exactly 1"):
        OPS.LLMM1(one_backend.ints(4, 8, dtype=torch.float16), one_backend.ints(n, 8, dtype=torch.float16), 4)
