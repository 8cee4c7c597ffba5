import copy

import pytest
import safetensors.torch
import torch

import vllm_rocm
from tests.int4_formats import FORMATS, Quantized
from tests.support import HALVES, ROOT, assert_exact, assert_sums, each_half, product
from vllm_rocm import Int4Weight

F16, BF16 = HALVES


def shuffled(dtype=F16, m=24, k=256, group=64):
    quantized = Quantized.random(m, k, group, dtype)
    quantized.scales = torch.randn(m, k // group).to(dtype)
    quantized.g_idx = (torch.randperm(k) // group).int()
    return quantized


@pytest.mark.parametrize("dtype", [F16, BF16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_packing_loses_nothing(name, dtype):
    for zeros, act_order in ((True, False), (False, False), (True, name != "awq")):
        quantized = shuffled(dtype)
        quantized.zeros = quantized.zeros if zeros else None
        quantized.g_idx = quantized.g_idx if act_order else None
        weight = FORMATS[name](quantized)
        assert (weight.shape, weight.group_size, weight.dequantize().dtype) == ((24, 256), 64, dtype)
        assert_exact(weight.dequantize(), quantized.dense())


@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_of_several_slabs_loses_nothing(name):
    quantized = Quantized.random(72, 65536, 64, F16)
    assert_exact(FORMATS[name](quantized).dequantize(), quantized.dense())


def test_against_the_packer_of_compressed_tensors():
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    quantized = Quantized.random(20, 256, 32, BF16)
    packed = helpers.pack_to_int32((quantized.q - 8).to(torch.int8), 4)
    zeros = helpers.pack_to_int32((quantized.zeros - 8).to(torch.int8), 4, packed_dim=0)
    assert_exact(Int4Weight.from_compressed_tensors(packed, quantized.scales, zeros).dequantize(), quantized.dense())


@pytest.mark.parametrize("dtype", [F16, BF16, torch.float32], ids=str)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group", [32, 128, 384, -1])
def test_from_float_is_within_half_a_step(dtype, symmetric, group):
    dense = torch.randn(13, 384).to(dtype)
    dense[0] = 0
    dense[1] = dense[1].abs() + 5
    dense[2] = -2
    weight = Int4Weight.from_float(dense, group, symmetric)
    step = weight.scales.float().repeat_interleave(weight.group_size, 1)
    assert ((weight._packed().dequantize(torch.float32) - dense).abs() <= 0.5001 * step).all()
    assert (step <= 1.01 * dense.abs().amax(1, keepdim=True) / 7.5).all()
    assert weight.dtype in HALVES and (weight.zeros.numel() == 0) == symmetric


def test_bad_weights_are_refused_when_packed():
    good = shuffled()
    qweight, qzeros, scales, g_idx = good.gptq()
    ragged = Quantized(torch.zeros(8, 160), torch.zeros(8, 2), torch.ones(8, 2, dtype=F16))
    for call, message in [
        (lambda: Int4Weight.from_float(torch.ones(8, 160), 128), "group size of 128 over k = 160 is ragged"),
        (lambda: Int4Weight.from_float(torch.ones(8, 128), 0), "group size of 0"),
        (lambda: Int4Weight.from_float(torch.ones(128)), r"weight has shape \[128\]"),
        (lambda: Int4Weight.from_float(torch.full((8, 128), torch.nan)), "NaN"),
        *((lambda pack=pack: pack(ragged), "2 groups over k = 160 are ragged") for pack in FORMATS.values()),
        (lambda: Int4Weight.from_gptq(qweight.long(), qzeros, scales), "qweight has dtype int64"),
        (lambda: Int4Weight.from_gptq(qweight, qzeros[:1], scales), r"qzeros has shape \[1, 3\]; expected \[4, 3\]"),
        (lambda: Int4Weight.from_gptq(qweight, qzeros, scales.T), "scales has shape"),
        (lambda: Int4Weight.from_gptq(qweight, qzeros, scales / 0), "scales holds NaN or infinity"),
        (lambda: Int4Weight.from_gptq(qweight, qzeros, scales, g_idx[1:]), "g_idx has shape"),
        (lambda: Int4Weight.from_gptq(qweight, qzeros, scales, g_idx + 1), "g_idx holds 1 to 4"),
        (lambda: Int4Weight.from_gptq(qweight, qzeros, scales, g_idx // 2), "g_idx gives group 0 128 columns"),
        (lambda: Int4Weight.from_awq(qweight, qzeros, scales), "scales has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_casting_a_model_moves_the_weight_and_keeps_its_scales():
    weight = FORMATS["gptq"](shuffled(F16))
    before = weight.dequantize()
    assert_exact(torch.nn.Sequential(weight).to(BF16).float()[0].dequantize(), before)
    moved = copy.deepcopy(weight).to("meta")
    assert moved.dtype == F16 and all(tensor.is_meta for tensor in moved.state_dict().values())


@pytest.mark.parametrize("target", [F16, torch.float32, torch.int64, "torch.HalfTensor"], ids=str)
def test_a_cast_does_not_reach_packed_data(target):
    weight = FORMATS["gptq"](shuffled(BF16))
    before = copy.deepcopy(weight.state_dict())
    torch.nn.Sequential(weight).type(target)
    torch.testing.assert_close(weight.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_through_safetensors(tmp_path, assign):
    source = torch.nn.ModuleDict({"w": FORMATS["gptq"](shuffled(BF16))})
    safetensors.torch.save_file(source.state_dict(), tmp_path / "w.safetensors")
    state = safetensors.torch.load_file(tmp_path / "w.safetensors")
    target = torch.nn.ModuleDict({"w": Int4Weight.from_float(torch.zeros(24, 256), 128, symmetric=True)})
    target.load_state_dict(state, assign=assign)
    for loaded in (target["w"], Int4Weight.from_state_dict(state, "w.")):
        torch.testing.assert_close(loaded.dequantize(), source["w"].dequantize(), rtol=0, atol=0)


def test_a_file_of_format_1_opens():
    state = safetensors.torch.load_file(ROOT / "tests/released/data/int4_format_1.safetensors")
    assert_exact(Int4Weight.from_state_dict(state, "weight.").dequantize(), state["expected"])


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("format_version", lambda v: v + 1, "format version is 2, and this release reads 1; upgrade"),
        ("format_version", None, "no tensor format_version"),
        ("zeros", None, "no tensor zeros"),
        ("packed", lambda t: t[:8], "scales has shape"),
        ("packed", lambda t: t.float(), "packed has dtype float32"),
        ("scales", lambda t: t[:, :3], "ragged"),
        ("zeros", lambda t: t[:1], "zeros has shape"),
        ("order", lambda t: t // 2, "not a permutation"),
    ],
)
def test_a_damaged_or_later_state_is_refused_whole(key, spoil, message):
    state = FORMATS["gptq"](shuffled()).state_dict()
    state[key] = spoil(state[key]) if spoil else None
    state = {name: tensor for name, tensor in state.items() if tensor is not None}
    target = FORMATS["gptq"](shuffled())
    before = target.dequantize()
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match=message):
        Int4Weight.from_state_dict(state)
    assert_exact(target.dequantize(), before)


def test_a_state_of_another_shape_is_refused():
    with pytest.raises(RuntimeError, match=r"packed has shape \[8, 32\]; expected \[24, 32\]"):
        FORMATS["gptq"](shuffled()).load_state_dict(FORMATS["gptq"](shuffled(m=8)).state_dict())


@each_half
def test_int4_linear_takes_what_f_linear_takes(one_backend, dtype):
    quantized = Quantized.random(24, 128, 32, dtype, one_backend.device)
    weight = FORMATS["awq"](quantized)
    x = one_backend.ints(2, 3, 128, dtype=dtype, bound=1)
    for view in (x[0, 0], x.transpose(0, 1), x.flatten()[1:129], x[:0], x.float()):
        assert_sums(vllm_rocm.int4_linear(view, weight), product(view, quantized.dense()))
    bias = one_backend.ints(3, 1, dtype=dtype)
    assert_exact(vllm_rocm.int4_linear(x, weight, bias), vllm_rocm.int4_linear(x, weight) + bias)
    with vllm_rocm.trace() as calls:
        vllm_rocm.int4_linear(x.requires_grad_(), weight)[0, 0, 5].backward()
    assert calls[0].op == "torch"
    assert_exact(x.grad[0, 0], quantized.dense()[5])
    with pytest.raises(ValueError, match="expected rows of k = 128"):
        vllm_rocm.int4_linear(x[..., :64], weight)


def test_any_bias_is_added_before_the_one_rounding(one_backend):
    weight = Int4Weight.from_float(one_backend.full((8, 128), 15, F16))
    x = one_backend.full((2, 128), 40, F16)
    bias = one_backend.full((8,), -30000, F16)
    for form in (bias, bias[None], bias[0], bias.float(), bias.expand(2, 8), bias.clone().requires_grad_()):
        assert (vllm_rocm.int4_linear(x, weight, form) == torch.tensor(46800).half()).all()
    with torch.autocast(one_backend.device, F16), vllm_rocm.trace() as calls:
        assert vllm_rocm.int4_linear(x.float(), weight, bias.float()).dtype == F16
    assert calls[0].op == "int4_gemm"


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e30])
def test_least_error_makes_no_group_worse(symmetric, scale):
    weight = (torch.randn(64, 512) * scale).bfloat16()
    weight[0] = 0
    errors = []
    for least_error in (False, True):
        values = (
            Int4Weight.from_float(weight, 128, symmetric, least_error=least_error)._packed().dequantize(torch.float32)
        )
        errors.append((values.double() - weight).view(-1, 128).square().sum(1))
    assert (errors[1] <= errors[0] * (1 + 1e-5)).all() and errors[1].sum() < 0.95 * errors[0].sum()


def test_from_float_stays_finite():
    assert Int4Weight.from_float(torch.tensor([[65504.0] + [0.0] * 7]).half(), 8).dequantize().isfinite().all()
