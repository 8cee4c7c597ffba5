import itertools

import pytest
import torch

from tests.kernels.gemm.plans import ROWS, assert_launched_as_planned, distinct, plans_of
from tests.support import (
    OPS,
    PRIVATE,
    assert_exact,
    assert_sums,
    before_unmapped_page,
    demanded,
    each_half,
    launching,
    product,
    refused,
)

F16 = torch.float16
E4M3 = torch.float8_e4m3fn
each_fp8 = pytest.mark.parametrize("fp8", [E4M3, torch.float8_e4m3fnuz], ids=["fn", "fnuz"])


def scale(backend, value):
    return backend.full((), value, torch.float32)


@each_fp8
@pytest.mark.parametrize("position", range(4))
def test_all_256_codes_in_each_byte_of_a_word(backend, fp8, position):
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=backend.device)
    codes[:, position] = torch.arange(256, device=backend.device)
    codes = codes.view(fp8)
    ones = backend.full((1, 16), 1, torch.float32).to(fp8)
    one = scale(backend, 1)
    as_weights = backend.full((1, 256), 7, F16)
    as_tokens = backend.full((256, 1), 7, F16)
    with launching("dot_gemm"):
        OPS.wvSplitKQ(codes, ones, None, as_weights, one, one, 1)
    for start in range(0, 256, 4):
        OPS.wvSplitKQ(ones, codes[start : start + 4], None, as_tokens[start : start + 4], one, one, 1)
    assert_exact(as_weights[0], codes.float()[:, position])
    assert_exact(as_tokens[:, 0], codes.float()[:, position])


@each_fp8
def test_every_plan_with_tensors_ending_at_an_unmapped_page(backend, fp8):
    shapes = itertools.product((1, 2, 4), ROWS, (16, 2048, 4096, 14336, 131072))
    ran = set()
    for case in distinct(plans_of("wvSplitKQ", backend.arch, fp8, *shape) for shape in shapes):
        n = max(1, case.tokens - 1)
        k = case.k(2048, 16)
        x, w = (before_unmapped_page(backend.ints(rows, k, dtype=fp8, bound=1)) for rows in (n, case.m))
        out = before_unmapped_page(backend.full((n, case.m), torch.nan, F16))
        with launching() as launches:
            PRIVATE.fp8_gemm(x, w, None, out, scale(backend, 4), scale(backend, 0.5), case.plan.choice)
        assert_launched_as_planned(launches, case.plan)
        assert_exact(out, 2 * product(x.float(), w.float()))
        ran.add(case.kernel)
    assert ran == demanded(backend.arch, f"dot_gemm<{str(fp8).removeprefix('torch.float8_')},")


@each_fp8
@each_half
@pytest.mark.parametrize(("n", "m"), [(1, 1), (2, 9), (3, 13), (4, 12)])
def test_strides_scales_bias_and_tail_rows(backend, guard, fp8, dtype, n, m):
    x = guard(backend.ints(n, 208, dtype=fp8), pad=16)
    w = guard(backend.ints(m, 208, dtype=fp8), pad=48)
    out = guard(backend.full((n, m), 0, dtype), pad=5)
    bias = guard(backend.ints(m, dtype=dtype))
    with launching():
        OPS.wvSplitKQ(w, x, bias, out, scale(backend, 0.375), scale(backend, 3), 36)
    assert_sums(out, product(x.float(), w.float()) * 1.125 + bias)


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda w: w.view(torch.float8_e4m3fnuz), "in_a has dtype float8_e4m3fnuz"),
        (0, lambda w: w[:, :16], "expected k = 16"),
        (1, lambda x: x.half(), "in_b has dtype float16"),
        (1, lambda x: x.expand(5, 32), "n = 5 tokens"),
        (2, lambda b: b.bfloat16(), "in_bias has dtype bfloat16"),
        (3, lambda out: out.float(), "out_c has dtype float32"),
        (3, lambda out: out[:, :3], r"out_c has shape \[1, 3\]; expected \[1, 4\]"),
        (4, lambda s: s.double(), "scale_a has dtype float64"),
        (5, lambda s: s.repeat(4), "scale_b has shape"),
        (6, lambda _: -1, "CuCount is -1"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(one_backend, position, spoil, message):
    b = one_backend
    out = b.full((1, 4), 7, F16)
    arguments = [
        b.ints(4, 32, dtype=E4M3),
        b.ints(1, 32, dtype=E4M3),
        b.ints(4, dtype=F16),
        out,
        scale(b, 1),
        scale(b, 1),
        1,
    ]
    arguments[position] = spoil(arguments[position])
    with refused(f"wvSplitKQ: .*{message}"):
        OPS.wvSplitKQ(*arguments)
    assert (out == 7).all()
