"""Fp8Weight and Mxfp4Weight: their values, their rounding, and what they refuse."""

import math

import pytest
import torch

from tests.support import assert_exact
from vllm_rocm import Fp8Weight, Mxfp4Weight

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def fp8_codes(m, k):
    return (torch.randn(m, k) * 60).clamp(-448, 448).to(FP8)


def bytes_of(*shape, value=127):
    return torch.full(shape, value, dtype=torch.uint8)


@pytest.mark.parametrize(("m", "k"), [(1, 1), (1, 300), (5, 7), (128, 256), (129, 100), (300, 257)])
@pytest.mark.parametrize(("rows", "columns"), [(None, None), (1, None), (128, 128), (1, 128)])
def test_each_fp8_code_meets_its_own_scale(m, k, rows, columns):
    row_of = torch.arange(m) // (rows or m)
    column_of = torch.arange(k) // (columns or k)
    codes = fp8_codes(m, k)
    scales = torch.randn(row_of[-1] + 1, column_of[-1] + 1)
    expected = codes.float() * scales[row_of][:, column_of]
    weight = Fp8Weight(codes, scales)
    assert (weight.shape, weight.dequantize().dtype) == ((m, k), torch.float32)
    assert_exact(weight.dequantize(), expected)
    for start in range(0, m, 128):
        slab = slice(start, min(start + 128, m))
        assert_exact(weight._packed().rows(slab).dequantize(torch.bfloat16), expected[slab])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_scalar_scale_stays_one_scale(shape, dtype):
    codes = fp8_codes(200, 8)
    weight = Fp8Weight(codes, torch.full(shape, 0.25, dtype=dtype))
    assert (weight.scales.tolist(), weight.scales.dtype) == ([[0.25]], torch.float32)
    assert_exact(weight.dequantize(), codes.float() / 4)


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
def test_fp8_rounds_to_nearest(block, magnitude):
    dense = torch.randn(260, 300) * magnitude
    dense[:128, :128] = 0
    dense[200] = 0
    weight = Fp8Weight.from_float(dense.T.contiguous().T, block=block)
    assert weight.scales.shape == ((3, 3) if block else (260, 1))
    assert ((weight.dequantize() - dense).abs() <= dense.abs() / 16 + 2**-10 * weight.scales.max()).all()
    assert (weight.codes.float()[256:, 256:] if block else weight.codes.float()[7]).abs().max() == 448


def test_blocks_keep_their_scales_across_slabs():
    dense = torch.arange(1.0, 4.0).repeat_interleave(128)[:300, None].expand(300, 20_000) * 448
    weight = Fp8Weight.from_float(dense, block=True)
    assert weight.scales[:, 0].tolist() == [1, 2, 3]
    assert torch.equal(weight.dequantize(), dense)


def test_every_mxfp4_byte_under_every_scale():
    codes = torch.arange(256, dtype=torch.uint8).expand(255, 256)
    scales = torch.arange(255, dtype=torch.uint8)[:, None].expand(255, 16)
    values = torch.stack([E2M1[codes.long() % 16], E2M1[codes.long() // 16]], -1).flatten(1)
    expected = values * 2.0 ** (scales[:, :1].double() - 127)
    weight = Mxfp4Weight(codes, scales)
    assert (weight.shape, weight.dequantize().dtype) == ((255, 512), torch.bfloat16)
    assert_exact(weight.dequantize(), expected)
    assert_exact(weight._packed().rows(slice(128, 140)).dequantize(torch.float16), expected[128:140])


def test_mxfp4_rounds_to_nearest_with_ties_to_even():
    ties = (E2M1[:7] + E2M1[1:8]).float() / 2
    dense = torch.zeros(3, 32)
    dense[:, :7] = torch.stack([ties.nextafter(ties - 1), ties, ties.nextafter(ties + 1)])
    expected = torch.stack([E2M1[:7], E2M1[[0, 2, 2, 4, 4, 6, 6]], E2M1[1:8]])
    for factor in (2.0**-100, -1.0, 2.0**100):
        assert_exact(Mxfp4Weight.from_float(dense * factor).dequantize()[:, :7], expected * factor)


@pytest.mark.parametrize(("largest", "rounded"), [(0, 0), (6.99, 6), (7, 8), (2**-128, 2**-128), (3.3e38, 6 * 2**125)])
def test_mxfp4_fits_its_scale_to_the_largest_value(largest, rounded):
    assert Mxfp4Weight.from_float(torch.full((1, 32), float(largest))).dequantize()[0, 0].item() == float(rounded)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Fp8Weight(fp8_codes(130, 300), torch.ones(3, 2)), r"\[3, 2\].* \[130, 1\] or \[2, 3\] or \[130, 3\]"),
        (lambda: Fp8Weight(fp8_codes(4, 8), torch.ones(4)), r"scales has shape \[4\]"),
        (lambda: Fp8Weight(fp8_codes(0, 8), torch.ones(1)), "codes has shape"),
        (lambda: Fp8Weight(fp8_codes(4, 8), bytes_of(4, 1)), "scales has dtype uint8"),
        (lambda: Fp8Weight(fp8_codes(4, 8).view(torch.float8_e5m2), torch.ones(1)), "codes has dtype float8_e5m2"),
        (lambda: Fp8Weight(fp8_codes(4, 8), torch.tensor(math.nan)), "scales holds NaN or infinity"),
        (lambda: Fp8Weight(fp8_codes(4, 8), torch.tensor(-math.inf)), "scales holds NaN or infinity"),
        (lambda: Fp8Weight(torch.tensor([[0xFE, 0x7F]]).byte().view(FP8), torch.ones(1)), "codes holds NaN"),
        (lambda: Fp8Weight(torch.tensor([[0xFF, 0x7E]]).byte().view(FP8), torch.ones(1)), "codes holds NaN"),
        (lambda: Fp8Weight(fp8_codes(4, 8), torch.ones(1, device="meta")), "different devices: cpu, meta"),
        (lambda: Fp8Weight.from_float(torch.full((4, 8), math.inf)), "weight holds NaN or infinity"),
        (lambda: Mxfp4Weight(bytes_of(4, 32), bytes_of(4, 4)), r"scales has shape \[4, 4\]; expected \[4, 2\]"),
        (lambda: Mxfp4Weight(bytes_of(4, 24), bytes_of(4, 1)), "k is 48; MXFP4 needs a multiple of 32"),
        (lambda: Mxfp4Weight(bytes_of(4, 16), bytes_of(4, 1, value=255)), "scales holds 255, which stands for NaN"),
        (lambda: Mxfp4Weight(bytes_of(4, 16), torch.ones(4, 1)), "scales has dtype float32"),
        (lambda: Mxfp4Weight.from_float(torch.ones(4, 40)), "k is 40"),
        (lambda: Mxfp4Weight.from_float(torch.full((4, 32), math.nan)), "weight holds NaN or infinity"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_codes_are_held_contiguous_and_aligned():
    raw = torch.arange(65, dtype=torch.uint8)
    for codes in (raw[1:].view(4, 16), raw[:64].view(16, 4).T):
        for weight in (Fp8Weight(codes.view(FP8), torch.ones(1)), Mxfp4Weight(codes, bytes_of(4, 1))):
            assert weight.codes.is_contiguous() and weight.codes.data_ptr() % 16 == 0
            assert torch.equal(weight.codes.view(torch.uint8), codes)
