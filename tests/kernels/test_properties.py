"""Seeded searches over shapes, strides, offsets and dtypes: an op is right within its limits, and refuses beyond."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vllm_rocm
from tests.int4_formats import FORMATS, Quantized
from tests.kernels.gemm.dense_ops import DENSE_OPS
from tests.kernels.norm.test_norms import MODES, run_raw
from tests.paged import Batch, assert_attends
from tests.support import HALVES, OPS, Guards, assert_sums, product, refused

pytestmark = pytest.mark.usefixtures("guarded_results")
search = settings(max_examples=25)
halves = st.sampled_from(HALVES)
# Mostly layouts that the raw ops take, so that most examples reach a kernel.
layouts = st.fixed_dictionaries({name: st.sampled_from([0, 0, 0, 16, 16, 48, 1, 4]) for name in ("pad", "offset")})


def right_or_refused(name, accepts, call):
    """`accepts` says whether the contract has the op take the call. `call` checks its own result."""
    if accepts:
        call()
    else:
        with refused(f"^{name}"):
            call()


def aligned(tensor, nbytes=16):
    steps = [tensor.data_ptr(), tensor.stride(0) * tensor.element_size() * (len(tensor) > 1)]
    return not tensor.numel() or all(step % nbytes == 0 for step in steps)


def test_right_or_refused_fails_an_op_that_always_refuses_or_never_does():
    def refuse():
        raise RuntimeError("op: no")

    with pytest.raises(RuntimeError):
        right_or_refused("op", True, refuse)
    with pytest.raises(pytest.fail.Exception):
        right_or_refused("op", False, lambda: None)


@search
@given(
    op=st.sampled_from(DENSE_OPS),
    dtype=halves,
    n=st.integers(1, 6) | st.integers(0, 40),
    m=st.integers(1, 70),
    k=st.integers(1, 300),
    x_layout=layouts,
    w_layout=layouts,
)
def test_dense(backend, op, dtype, n, m, k, x_layout, w_layout):
    guard = Guards()
    k = 8 * k if k % 7 else k
    x = guard(backend.ints(n, k, dtype=dtype, bound=1), **x_layout)
    w = guard(backend.ints(m, k, dtype=dtype, bound=1), **w_layout)
    accepts = op.takes(backend, dtype, n, m, k) and aligned(x) and aligned(w) and (n > 0 or op.name != "LLMM1")
    right_or_refused(op.name, accepts, lambda: assert_sums(op(x, w), product(x, w)))
    assert_sums(vllm_rocm.linear(x, w), product(x, w))
    guard.check()


@search
@given(
    n=st.integers(1, 5),
    m=st.integers(1, 40),
    eights=st.integers(1, 300),
    dtype=halves,
    w_layout=layouts,
    out_layout=layouts,
)
def test_fp8(backend, n, m, eights, dtype, w_layout, out_layout):
    guard = Guards()
    one = backend.full((), 1, torch.float32)
    x, w = (backend.ints(rows, 8 * eights, dtype=torch.float8_e4m3fn) for rows in (n, m))
    out = guard(backend.full((n, m), 0, dtype), **out_layout)

    w = guard(w, **w_layout)

    def call():
        OPS.wvSplitKQ(w, x, None, out, one, one, 1)
        assert_sums(out, product(x.float(), w.float()))

    right_or_refused("wvSplitKQ", n <= 4 and eights % 2 == 0 and aligned(w), call)
    guard.check()


@search
@given(
    mode=st.sampled_from(MODES),
    dtype=halves,
    outer=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    width=st.integers(1, 600),
    places=st.lists(layouts, min_size=4, max_size=4),
)
def test_norms(backend, mode, dtype, outer, width, places):
    guard = Guards()
    width = width if width % 2 else 4 * width
    shapes = (*outer, width), (*outer, width), (width,), (*outer, width)
    run_raw(
        mode, *(guard(backend.randn(*shape, dtype=dtype), **place) for shape, place in zip(shapes, places, strict=True))
    )
    guard.check()


@search
@given(
    name=st.sampled_from(list(FORMATS)),
    dtype=halves,
    n=st.integers(0, 32),
    words=st.integers(1, 9),
    group=st.sampled_from([8, 16, 32, 64, 128, 256]),
    groups=st.integers(1, 9),
    zeros=st.booleans(),
    layout=layouts,
)
def test_int4(backend, name, dtype, n, words, group, groups, zeros, layout):
    guard = Guards()
    quantized = Quantized.random(8 * words, group * groups, group, dtype, backend.device, zeros)
    x = guard(backend.ints(n, group * groups, dtype=dtype, bound=1), **layout)
    exact = product(x, quantized.dense())
    (w, scales, zero_points) = quantized.raw()
    assert_sums(vllm_rocm.int4_linear(x, FORMATS[name](quantized)), exact)
    w = guard(w.view(torch.uint8), **layout)
    right_or_refused(
        "wvSplitK_int4_g",
        aligned(x) and aligned(w, 4),
        lambda: assert_sums(OPS.wvSplitK_int4_g(w, x, scales, zero_points, None, 1, group), exact),
    )
    guard.check()


@settings(max_examples=12)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 3) | st.integers(1, 40), st.integers(0, 200)), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2), (9, 1)]),
    block=st.integers(1, 70),
    window=st.none() | st.integers(1, 100),
    causal=st.booleans(),
    dtype=halves,
    layout=layouts,
)
def test_attention(backend, lengths, heads, block, window, causal, dtype, layout):
    guard = Guards()
    batch = Batch(backend, lengths, heads, 64, dtype, block)
    q, k, v, *rest = batch.tensors()
    out = batch.run(
        [guard(q, **layout), guard(k, pad=8), guard(v), *rest], window=window, causal=causal, out=guard(q, **layout)
    )
    assert_attends(out, batch.exact(window=window, causal=causal))
    guard.check()
