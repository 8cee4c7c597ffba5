"""fp8 and MXFP4 weights under 16-bit activations."""

import itertools

import pytest
import torch

import vllm_rocm
from tests.kernels.gemm import weights
from tests.kernels.gemm.plans import ROWS, assert_launched_as_planned, distinct
from tests.support import (
    PRIVATE,
    assert_exact,
    assert_sums,
    before_unmapped_page,
    demanded,
    each_half,
    launching,
    product,
    refused,
    rows_far_apart,
)

F16 = torch.float16
BF16 = torch.bfloat16
each_format = pytest.mark.parametrize("name", ["fp8 block", "mxfp4"])


def one_plan_of_each_kernel(backend, known, dtype, token_counts):
    plans = ((n, plan) for n in token_counts for plan in known.plans(backend.arch, dtype, n))
    return {plan.launches[0].kernel: (n, plan) for n, plan in reversed(list(plans))}.values()


def every_code(name, device, scale=None):
    """Row r has code (r + c) at column c, so each code meets each byte of a word. fp8's two NaNs are left out."""
    if name == "mxfp4":
        nibbles = (torch.arange(16, device=device)[:, None] + torch.arange(128, device=device)) % 16
        return weights.mxfp4(nibbles, torch.full((16, 4), 127 if scale is None else scale, device=device))
    codes = (torch.arange(256, device=device)[:, None] + torch.arange(128, device=device)) % 256
    codes = codes.where(codes % 128 != 127, 0).to(torch.uint8).view(torch.float8_e4m3fn)
    return weights.fp8(codes, torch.full((256, 1), 1.0 if scale is None else scale, device=device))


@each_half
@each_format
def test_every_plan_with_tensors_ending_at_an_unmapped_page(backend, guarded_results, name, dtype):
    sample = weights.small(name, 8, 256, "cpu")
    shapes = itertools.product(
        (1, 2, 4, 8, 16, 24, 32), ROWS, (1024, 4096, 32768), (16,) if name == "mxfp4" else (8, 16)
    )
    candidates = (sample.plans(backend.arch, dtype, n, m=m, k=k, alignment=align) for n, m, k, align in shapes)
    ran = set()
    for case in distinct(candidates):
        unit = case.plan.k_tile  # The least that the plan allows, so the last step and the last block are ragged.
        k = case.k(backend.arch.wave * unit if case.rows < 16 else 128, 0) // 2 + 128 + unit
        known = weights.small(name if name == "mxfp4" else "fp8 group", case.m, k, backend.device)
        x = backend.ints(max(1, case.tokens - 1), k, dtype=dtype, bound=1)
        bias = backend.ints(case.m, dtype=dtype)
        with launching() as launches:
            x, w, scales, bias = map(before_unmapped_page, (x, *known.raw[1:3], bias))
            y = PRIVATE.quantized_gemm(x, known.raw[0], w, scales, None, bias, case.plan.choice)
        assert_launched_as_planned(launches, case.plan)
        assert_sums(y, product(x, known.values, bias))
        ran.add(case.kernel)
    kernels = demanded(backend.arch, name.split()[0])
    skinny = {kernel for kernel in kernels if "tiled" not in kernel and "dequantize" not in kernel}
    assert ran == {kernel for kernel in skinny if ("<bf16" in kernel) == (dtype == BF16)}


@each_half
@each_format
def test_every_code_in_every_kernel(backend, name, dtype):
    known = every_code(name, backend.device)
    one_hot = torch.eye(128, device=backend.device, dtype=dtype)
    for n, plan in one_plan_of_each_kernel(backend, known, dtype, (1, 2, 4, 8, 16, 24, 32, 128)):
        for first in range(0, 8, n):
            y = PRIVATE.quantized_gemm(one_hot[first : first + n], *known.raw, None, plan.choice)
            assert_exact(y, known.values.T[first : first + n])
    assert_exact(PRIVATE.dequantize(one_hot, *known.raw), known.values)


@each_half
def test_every_mxfp4_scale(backend, dtype):
    exponents = torch.arange(255, device=backend.device)[:, None].repeat(1, 4)
    known = weights.mxfp4(torch.arange(128, device=backend.device).repeat(255, 1) % 16, exponents)
    one_hot = torch.eye(128, device=backend.device, dtype=dtype)
    with launching("mxfp4_dequantize"):
        assert_exact(PRIVATE.dequantize(one_hot, *known.raw), known.values)
    for n in (1, 4, 16):
        with launching("mxfp4"):
            assert_exact(vllm_rocm.linear(one_hot[1 : 1 + n], known.module), known.values.T[1 : 1 + n])


@pytest.mark.parametrize("n", [1, 4, 16, 32])
@pytest.mark.parametrize(
    ("name", "scale", "dtype", "x"),
    [
        ("mxfp4", 0, BF16, 2.0**100),
        ("mxfp4", 254, BF16, 2.0**-100),
        ("mxfp4", 127 - 30, F16, 2.0**15),
        ("mxfp4", 127 + 26, F16, 2.0**-14),
        ("fp8", 2.0**-140, BF16, 2.0**110),
        ("fp8", 2.0**127, BF16, 2.0**-100),
        ("fp8", 2.0**-30, F16, 2.0**15),
        ("fp8", 2.0**20, F16, 2.0**-14),
    ],
)
def test_scales_multiply_fp32_sums_up_to_32_tokens(backend, name, scale, dtype, x, n):
    """Most of these weights are outside the range of x's dtype, and the results are inside it."""
    known = every_code(name, backend.device, scale)
    tokens = torch.eye(128, device=backend.device, dtype=dtype)[:n] * x
    with launching(name):
        assert_exact(vllm_rocm.linear(tokens, known.module), product(tokens, known.values))


@pytest.mark.parametrize(("name", "scale"), [("mxfp4", 127 + 26), ("fp8", 2.0**20)])
def test_a_weight_beyond_fp16_is_never_rounded_to_it(one_backend, name, scale):
    known = every_code(name, one_backend.device, scale)
    tokens = torch.eye(128, device=one_backend.device, dtype=F16)[:33] * 2**-14
    with vllm_rocm.trace() as calls:
        assert_exact(vllm_rocm.linear(tokens, known.module), product(tokens, known.values))
    assert [(call.op, "range" in call.reason) for call in calls] == [("torch", True)]
    with launching(name):
        assert_exact(vllm_rocm.linear(tokens.bfloat16(), known.module), product(tokens, known.values))


@pytest.mark.parametrize("n", [1, 4, 16, 40])
def test_range_is_kept_up_to_the_documented_limit(backend, n):
    """docs/fp8_mxfp4.md promises bf16 activations up to 2^112."""
    codes = backend.full((8, 1024), 448, F16).to(torch.float8_e4m3fn)
    largest_fp8 = weights.fp8(codes, backend.full((8, 1), 2**-20, torch.float32))
    largest_mxfp4 = weights.mxfp4(backend.full((8, 1024), 7, torch.int64), backend.full((8, 32), 110, torch.int64))
    x = backend.full((n, 1024), 2.0**112, BF16)
    for known in (largest_fp8, largest_mxfp4):
        with launching():
            assert_exact(vllm_rocm.linear(x, known.module), product(x, known.values))


@pytest.mark.parametrize("name", weights.FP8_LAYOUTS)
@pytest.mark.parametrize("k", [136, 272, 320])
def test_fp8_layouts_with_ragged_edges(backend, name, k):
    known = weights.small(name, 131, k, backend.device)
    for n in (1, 9, 70):
        x = backend.ints(n, k, dtype=BF16)
        with launching("fp8_"):
            assert_sums(vllm_rocm.linear(x, known.module), product(x, known.values))
    assert_exact(PRIVATE.dequantize(x, *known.raw), known.values)


@pytest.mark.parametrize("name", ["mxfp4", "int4 32"])
@pytest.mark.parametrize("k", [32, 96, 704, 2880])
def test_widths_that_are_no_multiple_of_128(backend, guard, name, k):
    known = weights.small(name, 20, k, backend.device)
    for n in (1, 7, 32):
        x = guard(backend.ints(n, k, dtype=F16, bound=1))
        with launching(name.split()[0]) as launches:
            assert_sums(vllm_rocm.linear(x, known.module), product(x, known.values))
    assert k < 128 or ("_dot_" in launches[0].kernel) == (not backend.arch.has_matrix)


@pytest.mark.parametrize("name", ["fp8 channel", "mxfp4"])
def test_32_bit_offset(one_backend, name):
    known = weights.small(name, 2, 128, one_backend.device)
    format, codes, scales, _ = known.raw
    far = rows_far_apart(codes.view(torch.uint8)).view(codes.dtype)
    x = one_backend.ints(200, 128, dtype=F16)
    for n in (1, 8, 200):
        assert_sums(PRIVATE.quantized_gemm(x[:n], format, far, scales, None, None, -1), product(x[:n], known.values))
    assert_exact(PRIVATE.dequantize(x, format, far, scales, None), known.values)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("fp8 block", lambda w, s: (w[:, :128], s, None), r"must contain M\*K bytes"),
        ("fp8 block", lambda w, s: (w, s.half(), None), "scales has dtype float16"),
        ("fp8 block", lambda w, s: (w, s[:1], None), r"scales has shape \[1, 2\]; expected \[2, 2\]"),
        ("fp8 block", lambda w, s: (w, s, s), "zeros came with a weight that is fp8"),
        ("mxfp4", lambda w, s: (w, s[:, :4], None), r"scales has shape \[130, 4\]; expected \[130, 8\]"),
        ("mxfp4", lambda w, s: (w.view(torch.int32), s, None), "w has dtype int32"),
        ("mxfp4", lambda w, s: (w.repeat(1, 2)[:, 8:136], s, None), "w has rows aligned to 8 bytes"),
    ],
)
def test_bad_input_is_refused(one_backend, name, spoil, message):
    x = one_backend.ints(1, 256, dtype=F16)
    format, codes, scales, _ = weights.small(name, 130, 256, one_backend.device).raw
    tensors = format, *spoil(codes, scales)
    with refused(message):
        PRIVATE.quantized_gemm(x, *tensors, None, -1)
    with refused(message):
        PRIVATE.dequantize(x, *tensors)


def test_a_format_is_never_guessed_from_the_dtypes(one_backend):
    x = one_backend.ints(1, 256, dtype=F16)
    int4, words, half_scales, _ = weights.small("int4 32", 16, 256, one_backend.device).raw
    mxfp4, pairs, exponents, _ = weights.small("mxfp4", 16, 256, one_backend.device).raw
    cases = [
        ("w has dtype int8", int4, words.view(torch.int8), half_scales),
        ("w has dtype uint8", int4, pairs, half_scales),
        ("scales has dtype float8_e4m3fn", mxfp4, pairs, exponents.view(torch.float8_e4m3fn)),  # NVFP4's tensors.
        ("w is dense, and came with scales", 0, x, half_scales),
        ("format is 99", 99, words, half_scales),
        ("format is -1", -1, words, half_scales),
    ]
    for message, *weight in cases:
        with refused(message):
            PRIVATE.quantized_gemm(x, *weight, None, None, -1)
        with refused(message):
            PRIVATE.dequantize(x, *weight, None)
