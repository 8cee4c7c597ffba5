"""Faults that users have met in other libraries' dense kernels."""

import pytest
import torch

import vllm_rocm
from tests.kernels.gemm.dense_ops import DENSE_OPS, ops_for
from tests.support import OPS, assert_exact, assert_sums, each_half, launching, product, refused, rows_far_apart

F16 = torch.float16


def every_way(backend, x, w, bias=None):
    """The result of each op that takes the call, and of `linear`, each shown to have launched a kernel."""
    ops = ops_for(backend, x.dtype, len(x), *w.shape, bias is not None)
    for call in (*ops, vllm_rocm.linear):
        with launching():
            y = call(x, w, bias)
        yield y


@each_half
@pytest.mark.parametrize("n", [1, 6])
def test_part_filled_wave(backend, dtype, n):
    rows = torch.arange(1, 9, device=backend.device).to(dtype)[:, None]
    for k in range(8, 1601, 8):
        x = backend.full((n, k), 1, dtype)
        w = rows.expand(8, k).contiguous()
        assert_exact(OPS.skinny_gemm(x, w, None), (k * rows.double().T).expand(n, 8))
        if n == 1:
            assert_exact(OPS.LLMM1(w, x, 4), k * rows.double().T)


@each_half
def test_the_row_stride_is_not_taken_for_k(backend, guard, dtype):
    x = guard(torch.tensor([[1] * 64, [2] * 64], device=backend.device, dtype=dtype), pad=16)
    for y in every_way(backend, x, guard(backend.full((16, 64), 1, dtype), pad=64)):
        assert y.tolist() == [[64] * 16, [128] * 16]


def test_transposed_operand(backend, guard):
    x = backend.ints(1, 64, dtype=F16)
    w = guard(backend.ints(16, 64, dtype=F16), strides=(1, 16))
    for op in ops_for(backend, F16, 1, 16, 64):
        with refused(rf"{op.name}: \w+ has strides \[1, 16\]; expected a last stride of 1"):
            op(x, w)
    assert_sums(vllm_rocm.linear(x, w), product(x, w))


@each_half
@pytest.mark.parametrize("m", [1, 9, 13])
@pytest.mark.parametrize("n", [1, 2, 7])
def test_tail_rows_are_not_stored(backend, guard, guarded_results, dtype, n, m):
    x = guard(backend.ints(n, 8, dtype=dtype))
    w = guard(backend.ints(m, 8, dtype=dtype))
    for y in every_way(backend, x, w):
        assert_sums(y, product(x, w))


@each_half
@pytest.mark.parametrize("n", [2, 4, 16])
def test_the_bias_is_neither_lost_nor_wrongly_wrapped(backend, guard, dtype, n):
    x = backend.full((n, 8), 0, dtype)
    w = backend.full((12, 8), 1, dtype)
    line = torch.arange(12, device=backend.device).to(dtype)
    table = torch.arange(12 * n, device=backend.device).to(dtype).view(n, 12)
    vectors = [guard(line), guard(line[None]), guard(line, strides=(2,))]
    wrapping = [guard(table, pad=3), guard(table[:2, :4]), guard(line[:3]), guard(table, strides=(1, n))]
    for op in ops_for(backend, dtype, n, 12, 8, bias=True):
        wraps = op.name.startswith("wvSplitK")
        for bias in vectors + wrapping * wraps:
            tile = torch.atleast_2d(bias)
            assert_exact(op(x, w, bias), tile.repeat(n // len(tile), 12 // tile.shape[1]))
        for bad in [line[:11], table[:1].repeat(3, 1), line.view(1, 1, 12)] + [line[:3], line[:0]] * (not wraps):
            with refused("bias has shape"):
                op(x, w, bad)
        if wraps:
            assert not op(x, w, line[:0]).any()
    for bias in (*vectors, table):
        assert_exact(vllm_rocm.linear(x, w, bias), bias.expand(n, 12))
    with pytest.raises(RuntimeError):
        vllm_rocm.linear(x, w, line[:11])


@each_half
@pytest.mark.parametrize("op", DENSE_OPS, ids=lambda op: op.name)
def test_kernel_missing_for_an_arch(backend, op, dtype):
    x = backend.ints(1, op.k_multiple, dtype=dtype)
    w = backend.ints(4, op.k_multiple, dtype=dtype)
    if op.takes(backend, dtype, 1, *w.shape):
        with launching():
            assert_sums(op(x, w), product(x, w))
    else:
        on_gfx10 = op.name == "wvSplitK"
        with refused(r"^wvSplitK is not built for gfx10 \(RDNA2\); use gemv_f16_rdna2" if on_gfx10 else op.name):
            op(x, w)
    assert_sums(OPS.skinny_gemm(x, w, None), product(x, w))


@pytest.mark.parametrize("k", [64, 65536])
def test_result_in_a_shared_buffer(backend, k):
    w = backend.full((4, k), 2**-6, F16)
    firsts = list(every_way(backend, backend.full((1, k), 1, F16), w))
    seconds = list(every_way(backend, backend.full((1, k), 2, F16), w))
    for first, second in zip(firsts, seconds, strict=True):
        assert (first == k / 64).all() and (second == k / 32).all()


@pytest.mark.parametrize("n", [1, 8])
def test_dot2_flushes_subnormals_only_where_documented(backend, n):
    for y in every_way(backend, backend.full((n, 64), 1024, F16), backend.full((4, 64), 2**-20, F16)):
        assert (y == (0 if backend.flushes_subnormals else 0.0625)).all()


@pytest.mark.parametrize("n", [1, 8])
def test_16_bit_partial_sums(backend, n):
    w = backend.full((4, 64), 256, F16)
    w[:, 32:] = -256
    for y in every_way(backend, backend.full((n, 64), 256, F16), w):
        assert_sums(y, torch.zeros_like(y))


@each_half
@pytest.mark.parametrize(("k", "x_offset", "w_offset"), [(64, 1, 0), (64, 0, 1), (7, 0, 0), (12, 0, 0), (4100, 0, 0)])
def test_misaligned_start(backend, guard, dtype, k, x_offset, w_offset):
    x = guard(backend.ints(1, k, dtype=dtype, bound=1), offset=x_offset)
    w = guard(backend.ints(4, k, dtype=dtype, bound=1), offset=w_offset)
    for op in ops_for(backend, dtype, 1, 4, 64):
        with refused("aligned to 2 bytes" if k == 64 else f"has k = {k}; expected a multiple of"):
            op(x, w)
    assert_sums(vllm_rocm.linear(x, w), product(x, w))


def test_cu_count_is_only_a_hint(one_backend):
    x = one_backend.randn(3, 2048, dtype=F16)
    w = one_backend.randn(40, 2048, dtype=F16)
    calls = {
        "wvSplitK": lambda count: OPS.wvSplitK(w, x, None, count),
        "wvSplitKrc": lambda count: OPS.wvSplitKrc(x, w, None, count),
    }
    for op in ops_for(one_backend, F16, 3, 40, 2048):
        if call := calls.get(op.name):
            assert torch.equal(call(1), call(36)) and torch.equal(call(1), call(304))
            with refused("CuCount is 0; expected a positive count"):
                call(0)


@pytest.mark.parametrize("n", [1, 2, 8])
def test_32_bit_offset(backend, n):
    x = backend.ints(n, 64, dtype=F16)
    w = backend.ints(2, 64, dtype=F16)
    for y in every_way(backend, rows_far_apart(x) if n == 2 else x, rows_far_apart(w)):
        assert_sums(y, product(x, w))


@each_half
def test_nan_and_infinity_stay_in_their_own_row_and_token(backend, dtype):
    x = backend.full((3, 40), 1, dtype)
    w = backend.full((5, 40), 1, dtype)
    x[2, 39] = torch.inf
    w[4, 39] = torch.nan
    for y in every_way(backend, x, w):
        assert_sums(y, product(x, w))
