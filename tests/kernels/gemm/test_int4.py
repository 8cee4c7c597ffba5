import itertools

import pytest
import torch

import vllm_rocm
from tests.int4_formats import FORMATS, Quantized
from tests.kernels.gemm.plans import ROWS, BlockCase, assert_launched_as_planned, block_cases, block_kernels, plans_of
from tests.support import (
    OPS,
    PRIVATE,
    assert_exact,
    assert_sums,
    before_unmapped_page,
    each_half,
    launching,
    product,
    refused,
    rows_far_apart,
)
from tools.build.archs import AUDITED
from vllm_rocm import Int4Weight
from vllm_rocm._runtime import cards

F16 = torch.float16
BF16 = torch.bfloat16


def raw(x, quantized, bias=None, place=lambda tensor: tensor):
    w, scales, zeros = (t if t is None else place(t) for t in quantized.raw())
    with launching("vllm_int4_"):
        return OPS.wvSplitK_int4_g(w, place(x), scales, zeros, bias, 1, quantized.group)


def through(weight, x):
    with launching("int4_"):
        return vllm_rocm.int4_linear(x, weight)


def constant(backend, k, group, q, zero, dtype=F16):
    shape = 8, k // group
    return Quantized(
        backend.full((8, k), q, torch.int64), backend.full(shape, zero, torch.int64), backend.full(shape, 1, dtype)
    )


@each_half
def test_every_kernel_of_vllms_op_with_tensors_ending_at_an_unmapped_page(backend, guarded_results, dtype):
    shapes = itertools.product((1, 2, 4, 8, 16, 32), (8, 32, 128))
    candidates = (plans_of("wvSplitK_int4_g", backend.arch, dtype, n, 64, 8192, group_size=size) for n, size in shapes)
    cases = [case for case in block_cases(itertools.chain(*candidates)) if case.waves == 3]
    for case in cases:
        k = case.k(case.span, rounds=1)
        quantized = Quantized.random(case.rows + 3, k, case.span, dtype, backend.device)
        x = backend.ints(max(1, case.tokens - 1), k, dtype=dtype, bound=1)
        bias = backend.ints(case.rows + 3, dtype=dtype)
        with launching() as launches:
            tensors = map(before_unmapped_page, (x, *quantized.raw(), bias))
            y = PRIVATE.vllm_int4_gemm(*tensors, case.span, case.plan.choice)
        assert_launched_as_planned(launches, case.plan)
        assert_sums(y, product(x, quantized.dense(), bias))
    assert {case.kernel for case in cases} == block_kernels(backend.arch, dtype, "vllm_int4_")


@pytest.mark.parametrize("name", AUDITED)
def test_vllms_op_has_no_kernel_that_the_rules_never_choose(name):
    arch = cards.ARCHS[name]
    shapes = itertools.product((1, 2, 4, 8, 16, 32), ROWS, (128, 4096), (8, 32, 128))
    defaults = (plans_of("wvSplitK_int4_g", arch, F16, n, m, k, group_size=size)[0] for n, m, k, size in shapes)
    assert {plan.launches[0].kernel for plan in defaults} == block_kernels(arch, F16, "vllm_int4_")


@pytest.mark.parametrize("arch", cards.ARCHS.values(), ids=lambda arch: arch.id)
@pytest.mark.parametrize("op", ["wvSplitK_int4_g", "int4_gemm"])
def test_a_plan_always_exists_and_no_scale_covers_less_than_it_sums(arch, op):
    for k in (*range(8, 200, 8), 256, 576, 4096, 11008):
        groups = {k} | {2**power for power in range(3, 13) if k % 2**power == 0}
        for group, n, m in itertools.product(groups, (1, 2, 3, 5, 9, 17, 32), (8, 28672)):
            alignment = 16 if op == "int4_gemm" else (4, 8, 16)[n % 3] if m == 8 else min(16, k // 2 & -(k // 2))
            for case in map(BlockCase.of, plans_of(op, arch, F16, n, m, k, group_size=group, w_alignment=alignment)):
                assert group == k or group % case.span == 0
                assert alignment == 16 or case.span == 8


@each_half
def test_rows_of_one_and_a_half_loads(backend, dtype):
    quantized = Quantized.random(24, 48, 48, dtype, backend.device)
    x = backend.ints(1, 48, dtype=dtype)
    assert_sums(raw(x, quantized, place=before_unmapped_page), product(x, quantized.dense()))


@each_half
@pytest.mark.parametrize("n", [1, 2, 3, 5, 16, 17, 32])
def test_random_data(backend, guard, dtype, n):
    for group, zeros in zip((32, 64, 128, 256, 768), itertools.cycle((True, False))):
        quantized = Quantized.random(41, 768, group, dtype, backend.device, zeros)
        quantized.scales = backend.randn(*quantized.scales.shape, dtype=dtype)
        x = backend.randn(n, 768, dtype=dtype)
        bias = backend.randn(41, dtype=dtype)
        x[x.abs() < 2**-14] = 0
        y = raw(x, quantized, guard(bias), lambda tensor: guard(tensor, pad=8))
        exact = product(x, quantized.dense(), bias)
        terms = product(x.abs(), quantized.scales.abs().repeat_interleave(group, 1)) * 16
        assert ((y - exact).abs() <= exact.abs() * torch.finfo(dtype).eps / 2 + 2**-23 * terms).all()


@each_half
@pytest.mark.parametrize("k", [32, 64, 96, 160])
@pytest.mark.parametrize("n", [1, 4, 9])
def test_load_wider_than_the_k_tile(backend, dtype, n, k):
    quantized = Quantized.random(16, k, 32, dtype, backend.device)
    x = backend.ints(n, k, dtype=dtype)
    assert_sums(raw(x, quantized, place=before_unmapped_page), product(x, quantized.dense()))


@each_half
@pytest.mark.parametrize("name", ["gptq", "gptq_v2"])
def test_gptq_zero_off_by_one(backend, name, dtype):
    quantized = constant(backend, 128, 128, 8, 8, dtype)
    assert quantized.gptq(v2=name == "gptq_v2")[1].item() & 15 == (8 if name == "gptq_v2" else 7)
    assert not through(FORMATS[name](quantized), backend.full((1, 128), 1, dtype)).any()


@each_half
def test_zero_point_wraps(backend, dtype):
    quantized = constant(backend, 128, 128, 1, 0, dtype)
    quantized.zeros[1::2] = 15
    assert through(FORMATS["gptq"](quantized), backend.full((1, 128), 1, dtype)).tolist() == [[128, -1792] * 4]


@pytest.mark.parametrize("n", [1, 4, 16])
@pytest.mark.parametrize(("group", "expected"), [(32, 4352), (64, 2304), (128, 1280), (256, 768), (512, 512)])
def test_group_index(backend, n, group, expected):
    quantized = constant(backend, 512, group, 4, 3)
    quantized.scales *= torch.arange(1, 512 // group + 1, device=backend.device)
    assert (raw(backend.full((n, 512), 1, F16), quantized) == expected).all()


@pytest.mark.parametrize("n", [1, 40])
@pytest.mark.parametrize("name", ["gptq", "compressed_tensors"])
def test_act_order_is_not_ignored(backend, name, n):
    quantized = constant(backend, 64, 32, 9, 8)
    quantized.scales[:, 1] = 4
    quantized.g_idx = torch.arange(64, device=backend.device, dtype=torch.int32) % 2
    x = backend.full((n, 64), 1, F16)
    x[:, 32:] = 0
    assert (through(FORMATS[name](quantized), x) == 80).all()


@each_half
@pytest.mark.parametrize("name", FORMATS)
def test_nibble_order(backend, name, dtype):
    q = (torch.arange(16)[:, None] + torch.arange(128)).to(backend.device) % 16
    weight = FORMATS[name](Quantized(q, None, backend.full((16, 1), 1, dtype)))
    one_hot = torch.eye(128, device=backend.device, dtype=dtype)
    for tokens in (slice(37, 38), slice(3, 7), slice(0, 32), slice(96, 128), slice(0, 128)):
        assert_exact(through(weight, one_hot[tokens]), (q - 8).T[tokens])


@pytest.mark.parametrize("n", [1, 8, 40])
def test_bf16_is_not_passed_through_fp16(backend, n):
    weight = FORMATS["gptq"](constant(backend, 128, 128, 9, 8, F16))
    assert (through(weight, backend.full((n, 128), 131072, BF16)) == 131072 * 128).all()


@pytest.mark.parametrize("n", [1, 4, 16, 32])
def test_fp16_scales_keep_their_precision_under_bf16(backend, n):
    quantized = constant(backend, 256, 128, 9, 8, F16)
    quantized.scales[:, 0] = 1 + 2**-10
    quantized.scales[:, 1] = -1
    assert (through(FORMATS["awq"](quantized), backend.full((n, 256), 1, BF16)) == 128 * 2**-10).all()


@each_half
def test_the_raw_op_dequantizes_into_its_output(backend, guard, dtype):
    quantized = Quantized.random(43, 1088, 64, F16, backend.device)
    out = guard(backend.full((43, 1088), torch.nan, dtype))
    with launching("vllm_int4_dequantize"):
        OPS.int4_dequantize(out, *map(before_unmapped_page, quantized.raw()), 64)
    assert_exact(out, quantized.dense())


@pytest.mark.parametrize("n", [1, 4, 16, 40])
@pytest.mark.parametrize("group", [32, 128, 1024])
def test_range_is_kept_where_every_term_is_large(backend, n, group):
    quantized = constant(backend, 1024, group, 15, 14, BF16)
    assert (through(FORMATS["awq"](quantized), backend.full((n, 1024), 2.0**113, BF16)) == 2.0**123).all()


@pytest.mark.parametrize("n", [1, 16])
def test_weight_types_padding_and_alignment(backend, guard, n):
    quantized = Quantized.random(12, 256, 128, F16, backend.device)
    x = backend.ints(n, 256, dtype=F16)
    w, scales, zeros = quantized.raw()
    for dtype, pad in itertools.product((torch.int8, torch.uint8, torch.int32), (0, 4, 8, 16)):
        padded = guard(w.view(dtype), pad=pad // dtype.itemsize)
        y = OPS.wvSplitK_int4_g(padded, x, guard(scales, pad=1), guard(zeros, pad=1).view(torch.uint32), None, 304, 128)
        assert_sums(y, product(x, quantized.dense()))


def test_bf16_scales_keep_their_range_under_fp16(one_backend):
    quantized = constant(one_backend, 128, 128, 9, 8, BF16)
    quantized.scales *= 131072
    weight = FORMATS["awq"](quantized)
    assert (through(weight, one_backend.full((32, 128), 2**-10, F16)) == 16384).all()
    assert (vllm_rocm.int4_linear(one_backend.full((33, 128), 2**-10, F16), weight) == 16384).all()


def test_bf16_scales_within_fp16s_range_take_the_kernels(one_backend):
    weight = FORMATS["awq"](constant(one_backend, 128, 128, 9, 8, BF16))
    assert (through(weight, one_backend.full((33, 128), 1, F16)) == 128).all()


def test_bias_wraps_and_tail_rows(backend):
    quantized = Quantized.random(9, 64, 64, F16, backend.device)
    x = backend.ints(4, 64, dtype=F16)
    bias = backend.ints(2, 3, dtype=F16)
    assert_sums(raw(x, quantized, bias), product(x, quantized.dense(), bias.repeat(2, 3)))


@pytest.mark.parametrize("n", [1, 2])
def test_32_bit_offset(backend, n):
    quantized = Quantized.random(2, 128, 128, F16, backend.device)
    x = backend.ints(n, 128, dtype=F16)
    w, scales, zeros = quantized.raw()
    y = OPS.wvSplitK_int4_g(rows_far_apart(w.view(torch.uint8)), x, rows_far_apart(scales), zeros, None, 1, 128)
    assert_sums(y, product(x, quantized.dense()))


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda w: w[:, :8], r"must contain M\*K/2 bytes"),
        (0, lambda w: w.long(), "in_a has dtype int64"),
        (0, lambda w: w.T.contiguous().T, "in_a has strides"),
        (1, lambda x: x.repeat(33, 1), "n = 33 tokens"),
        (1, lambda x: x.float(), "in_b has dtype float32"),
        (1, lambda x: x.repeat(1, 2)[:, 1:129], "in_b has rows aligned to 2 bytes"),
        (2, lambda s: s.bfloat16(), "in_scale has dtype bfloat16"),
        (2, lambda s: s[:, :1], r"in_scale has shape \[16, 1\]; expected \[16, 2\]"),
        (3, lambda z: z.half(), "Zero points must be int32 or uint32"),
        (3, lambda z: z[:1], r"in_zero_points has shape \[1, 2\]; expected \[2, 2\]"),
        (4, lambda b: b[:11], "in_bias has shape"),
        (5, lambda _: 0, "CuCount is 0"),
        (6, lambda _: 48, "group_size is 48"),
        (6, lambda _: 0, "group_size is 0"),
    ],
)
def test_bad_input_is_refused(one_backend, position, spoil, message):
    w, scales, zeros = Quantized.random(16, 128, 64, F16, one_backend.device).raw()
    arguments = [w, one_backend.ints(1, 128, dtype=F16), scales, zeros, one_backend.ints(16, dtype=F16), 1, 64]
    arguments[position] = spoil(arguments[position])
    with refused(f"wvSplitK_int4_g: .*{message}"):
        OPS.wvSplitK_int4_g(*arguments)


def test_opcheck_zero_tokens_and_torch_compile(one_backend):
    quantized = Quantized.random(16, 128, 64, F16, one_backend.device)
    x = one_backend.ints(40, 128, dtype=F16)
    w, scales, zeros = quantized.raw()
    torch.library.opcheck(OPS.wvSplitK_int4_g.default, (w, x[:2], scales, zeros, None, 1, 64))
    torch.library.opcheck(OPS.int4_dequantize.default, (x[:16].clone(), w, scales, zeros, 64))
    assert OPS.wvSplitK_int4_g(w, x[:0], scales, zeros, None, 1, 64).shape == (0, 16)

    weight = Int4Weight.from_awq(*quantized.awq())
    compiled = torch.compile(vllm_rocm.int4_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    with vllm_rocm.trace() as calls:
        for n in (40, 2):
            assert_sums(compiled(x[:n].clone(), weight), product(x[:n], quantized.dense()))
    assert [call.op for call in calls] == ["int4_gemm"] * 2
