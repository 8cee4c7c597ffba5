"""Some loops multiply in fp16 whatever the model's dtype. No value that the model's dtype holds may be lost there."""

import pytest
import torch

import vllm_rocm
from tests.int4_formats import Quantized
from tests.kernels.gemm import weights
from tests.support import assert_exact, assert_rounded, launching, product
from vllm_rocm._ops.gemm.before_norm import LINEAR_BEFORE_NORM
from vllm_rocm._ops.gemm.fused_linear import FUSED_LINEAR, NO_ACTIVATION, Linear, flattened

F16 = torch.float16
BF16 = torch.bfloat16
each_format = pytest.mark.parametrize("name", ["int4 32", "int4 128", "fp8 group", "mxfp4"])
each_loop = pytest.mark.parametrize("n", [1, 2, 4, 16])


def zero_under(columns, name, device):
    codes = torch.randint(16, (16, 256), device=device)
    codes[:, columns] = 8
    if name == "mxfp4":
        return weights.mxfp4(codes, torch.full((16, 8), 127, device=device))
    if name.startswith("fp8"):
        return weights.fp8((codes - 8).float().to(torch.float8_e4m3fn), torch.ones(16, 2, device=device))
    groups = 256 // int(name.split()[1])
    return weights.int4(Quantized(codes, None, torch.ones(16, groups, device=device, dtype=BF16)))


def normed_product(x, norm_weight, known):
    with launching():
        return FUSED_LINEAR(
            x, norm_weight, 1e-6, 0.0, NO_ACTIVATION, None, *flattened([Linear(known.module._packed())])
        )


@each_format
@pytest.mark.parametrize("n", [1, 2, 4])
@pytest.mark.parametrize(("dtype", "residual"), [(F16, 3e4), (BF16, 1e17), (BF16, 1e30)])
def test_x_overflows_before_its_norm_is_applied(backend, name, n, dtype, residual):
    """The squares of 1e30 overflow fp32, in transformers too, whose result is then zero."""
    known = weights.small(name, 16, 384, backend.device)
    x = (backend.ints(n, 384, dtype=torch.float32).sign() * residual).to(dtype)
    wide = x.float()
    normed = wide * (wide.square().mean(1, keepdim=True) + 1e-6).rsqrt() * 50
    expected = product(normed, known.values)
    y = normed_product(x, backend.full((384,), 50, dtype), known)
    assert (y - expected).norm() <= torch.finfo(dtype).eps * expected.norm()


@each_loop
@pytest.mark.parametrize("residual", [1e-20, 1e17, 1e30, 3e38])
def test_nor_does_it_overflow_where_the_norm_is_split(backend, n, residual):
    known = weights.small("int4 32", 128, 128, backend.device)
    linear = Linear(known.module._packed())
    y = (backend.ints(n, 128, dtype=torch.float32).sign() * residual).to(BF16)
    norm_weight = backend.full((128,), 50, BF16)
    with launching("int4_"):
        _, x, squares = LINEAR_BEFORE_NORM(0 * y, y, *linear.weight.operands, None, norm_weight, 0.0)
        z = FUSED_LINEAR(x, None, 1e-6, 0.0, NO_ACTIVATION, None, *flattened([linear], squares))
    wide = y.float()
    expected = product(wide * (wide.square().mean(1, keepdim=True) + 1e-6).rsqrt() * 50, known.values)
    assert (z - expected).norm() <= torch.finfo(BF16).eps * expected.norm()


@each_format
@each_loop
@pytest.mark.parametrize(("large", "value"), [(slice(0, 128), 1e6), (slice(5, 6), 1e4)], ids=["block", "column"])
def test_a_large_x_hides_a_small_one(backend, name, n, large, value):
    """W is zero under the large values. Within one block of 128, docs/ops.md promises a ratio of 2^28."""
    known = zero_under(large, name, backend.device)
    x = (backend.ints(n, 256, dtype=torch.float32) + 0.5).mul(1e-3).to(BF16)
    x[:, large] = value
    with launching(name.split()[0]):
        y = vllm_rocm.linear(x, known.module)
    expected = product(x, known.values)
    assert (y - expected).norm() <= torch.finfo(BF16).eps * expected.norm()


@each_loop
@pytest.mark.parametrize("kind", [vllm_rocm.Int4Weight, vllm_rocm.Fp8Weight, vllm_rocm.Mxfp4Weight])
def test_the_largest_x_and_an_infinite_one(backend, kind, n):
    weight = kind.from_float(backend.randn(16, 256, dtype=BF16) * 1e-3)
    values = weight._packed().dequantize(torch.float64)
    largest = backend.randn(n, 256, dtype=BF16).sign() * torch.finfo(BF16).max
    infinite = backend.randn(n, 256, dtype=BF16)
    infinite[:, 5] = torch.inf
    with launching("int4_", "fp8_", "mxfp4_"):
        y, z = (vllm_rocm.linear(x, weight) for x in (largest, infinite))
    expected = product(largest, values)
    assert (y.double() - expected).norm() <= torch.finfo(BF16).eps * expected.norm()
    torch.testing.assert_close(z.double(), product(infinite, values), equal_nan=True)


@each_loop
@pytest.mark.parametrize("exponent", [-40, 40])
def test_mxfp4_scales_leave_fp16(backend, n, exponent):
    nibbles = torch.randint(16, (16, 256), device=backend.device)
    known = weights.mxfp4(nibbles, backend.full((16, 8), 127 + exponent, torch.int64))
    x = backend.ints(n, 256, dtype=BF16)
    with launching("mxfp4"):
        assert_exact(vllm_rocm.linear(x, known.module), product(x, known.values))


@each_loop
@pytest.mark.parametrize("scale", [1e-9, 1e5])
@pytest.mark.parametrize("group", [32, 128])
def test_bf16_scales_leave_fp16(backend, n, group, scale):
    quantized = Quantized.random(16, 256, group, BF16, backend.device)
    quantized.scales *= scale
    known = weights.int4(quantized)
    x = backend.randn(n, 256, dtype=BF16)
    with launching("int4"):
        y = vllm_rocm.linear(x, known.module)
    assert_rounded(y * 2.0**40, x * 2.0**40, known.values)
