"""Seeded searches over shapes, strides, offsets and dtypes: every op is right or refuses, and writes nothing else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vllm_rocm
from tests.int4_formats import FORMATS, Quantized
from tests.kernels.dense_ops import DENSE_OPS
from tests.kernels.test_norms import MODES, run_raw
from tests.paged import Batch, assert_attends
from tests.support import HALVES, OPS, Guards, assert_sums, product
from vllm_rocm import _library

pytestmark = pytest.mark.usefixtures("guarded_results")
search = settings(max_examples=25)
halves = st.sampled_from(HALVES)
# Mostly layouts that the raw ops take, so that most examples reach a kernel.
layouts = st.fixed_dictionaries({name: st.sampled_from([0, 0, 0, 16, 16, 48, 1, 4]) for name in ("pad", "offset")})


def right_or_refused(name, call):
    """`call` checks its own result."""
    with _library.launches() as launches:
        try:
            call()
            return
        except RuntimeError as error:
            message = str(error)
    assert message.startswith(name) and not launches, message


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
    guard, k = Guards(), 8 * k if k % 7 else k
    x, w = (
        guard(backend.ints(n, k, dtype=dtype, bound=1), **x_layout),
        guard(backend.ints(m, k, dtype=dtype, bound=1), **w_layout),
    )
    right_or_refused(op.name, lambda: assert_sums(op(x, w), product(x, w)))
    assert_sums(vllm_rocm.linear(x, w), product(x, w))
    guard.check()


@search
@given(
    n=st.integers(1, 5),
    m=st.integers(1, 40),
    runs=st.integers(1, 300),
    dtype=halves,
    w_layout=layouts,
    out_layout=layouts,
)
def test_fp8(backend, n, m, runs, dtype, w_layout, out_layout):
    guard, one = Guards(), backend.full((), 1, torch.float32)
    x, w = (backend.ints(rows, 8 * runs, dtype=torch.float8_e4m3fn) for rows in (n, m))
    out = guard(backend.full((n, m), 0, dtype), **out_layout)

    def call():
        OPS.wvSplitKQ(guard(w, **w_layout), x, None, out, one, one, 1)
        assert_sums(out, product(x.float(), w.float()))

    right_or_refused("wvSplitKQ", call)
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
    guard, width = Guards(), width if width % 2 else 4 * width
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
    guard, quantized = Guards(), Quantized.random(8 * words, group * groups, group, dtype, backend.device, zeros)
    x = guard(backend.ints(n, group * groups, dtype=dtype, bound=1), **layout)
    exact, (w, scales, zero_points) = product(x, quantized.dense()), quantized.raw()
    assert_sums(vllm_rocm.int4_linear(x, FORMATS[name](quantized)), exact)
    w = guard(w.view(torch.uint8), **layout)
    right_or_refused(
        "wvSplitK_int4_g", lambda: assert_sums(OPS.wvSplitK_int4_g(w, x, scales, zero_points, None, 1, group), exact)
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
    guard, batch = Guards(), Batch(backend, lengths, heads, 64, dtype, block)
    q, k, v, *rest = batch.tensors()
    out = batch.run(
        [guard(q, **layout), guard(k, pad=8), guard(v), *rest], window=window, causal=causal, out=guard(q, **layout)
    )
    assert_attends(out, batch.exact(window=window, causal=causal))
    guard.check()
