"""BlockWeight's conversions and its stored form."""

import copy
import pickle

import gguf
import pytest
import safetensors.torch
import torch

from tests.gguf_blocks import block_columns, random_blocks, values_of
from tests.kernels.gemm.weights import E2M1
from tests.support import assert_exact
from vllm_rocm import BlockWeight
from vllm_rocm._weights.block import bit_stream, integers, nvfp4, weight
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES, held_bytes
from vllm_rocm._weights.block.pair import GateAndUp

each_type = pytest.mark.parametrize("type", GGUF_TYPES)
EXTREME_SCALES = (0.0, 1.0, -1.0, 2.0**-24, -(2.0**-20), 65504.0, -65504.0, 1e-3)
WIDENED = ("IQ1", "IQ2", "IQ3")


def random_weight(type, m=21, k=512):
    return BlockWeight.from_gguf(random_blocks(type, m, k), type)


def random_integers(bits, m, k, group, dtype=torch.float16):
    codes, zeros = (torch.randint(1 << bits, (m, size), dtype=torch.uint8) for size in (k, k // group))
    return codes, bits, (torch.randn(m, k // group) / 100).to(dtype), zeros


def integer_values(codes, bits, scales, zeros):
    steps = codes.unflatten(1, (scales.shape[1], -1)).float() - zeros[..., None]
    return (steps * scales.float()[..., None]).flatten(1)


@each_type
@pytest.mark.parametrize("m", [1, 21, 32])
def test_a_scales_high_bits_or_its_sign(type, m):
    for k in (256, 768) if block_columns(type) == 256 else (32, 160, 640, 704, 2880):
        blocks = random_blocks(type, m, k, EXTREME_SCALES)
        assert_exact(BlockWeight.from_gguf(blocks, type).dequantize(), values_of(blocks, type))


@pytest.mark.parametrize("type", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_blocks_that_the_gguf_package_wrote(type):
    blocks = torch.from_numpy(gguf.quantize(torch.randn(21, 96).numpy(), gguf.GGMLQuantizationType[type]))
    assert_exact(BlockWeight.from_gguf(blocks, type).dequantize(), values_of(blocks, type))


@each_type
def test_its_size_is_near_that_in_the_file(type):
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    assert GGUF_TYPES[type][1:3] == (columns, size)
    assert random_weight(type, 32, 2048)._packed().data.nbytes == held_bytes(type, 32, 2048)
    if not type.startswith(WIDENED):
        assert held_bytes(type, 4096, 2048) <= 1.05 * 4096 * 2048 // columns * size


@pytest.mark.parametrize("type", ["Q4_K", "Q5_1", "MXFP4"])
def test_a_weight_of_several_slabs(monkeypatch, type):
    monkeypatch.setattr(weight, "SLAB_ELEMENTS", 1024)
    blocks = random_blocks(type, 53, 512)
    blocks[-1] = random_blocks(type, 1, 512, (65504.0,)) if type != "MXFP4" else 200
    made = BlockWeight.from_gguf(blocks, type)
    assert_exact(made.dequantize(), values_of(blocks, type))
    assert made._packed().exceeds_fp16 and not random_weight(type)._packed().exceeds_fp16


@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "Q8_0", "IQ2_S", "MXFP4"])
@pytest.mark.parametrize("run", [1, 32, 128])
def test_columns_in_another_order(type, run):
    blocks = random_blocks(type, 21, 768)
    order = torch.arange(768).view(-1, run).roll(1, 0).flatten()
    made = BlockWeight.from_gguf(blocks, type, order)
    assert_exact(made.dequantize()[:, order], values_of(blocks, type))
    moves_codes = type != "MXFP4" and run >= (32 if type == "Q8_0" else 128)
    assert (made._packed().order is None) == moves_codes
    assert_exact(BlockWeight.from_state_dict(made.state_dict()).dequantize(), made.dequantize())


@pytest.mark.parametrize("bits", integers.WIDTHS)
@pytest.mark.parametrize(
    ("k", "group", "dtype"),
    [
        (160, 32, torch.float16),
        (192, 64, torch.bfloat16),
        (384, 128, torch.float32),
        (512, 256, torch.float16),
        (200, 200, torch.float32),
        (8, 8, torch.bfloat16),
    ],
)
def test_integers_come_back_as_they_were(bits, k, group, dtype):
    given = codes, _, scales, zeros = random_integers(bits, 21, k, group, dtype)
    made = BlockWeight.from_integers(*given)
    assert made.type_name == f"int{bits}"
    assert_exact(made.dequantize(), integer_values(*given))
    for back, original in zip(integers.parts_of(made._row_major()), (codes, scales.float(), zeros), strict=True):
        assert torch.equal(back, original)
    middle = torch.full_like(zeros, 1 << bits - 1)
    assert_exact(BlockWeight.from_integers(*given[:3]).dequantize(), integer_values(*given[:3], middle))


def test_integers_with_act_order():
    given = random_integers(3, 21, 128, 32)
    order = torch.randperm(128).int()
    assert_exact(BlockWeight.from_integers(*given, order).dequantize()[:, order], integer_values(*given))


@pytest.mark.parametrize("factor", [0.37, torch.tensor(3e-4), torch.rand(21, 1)])
def test_nvfp4(factor):
    nibbles = torch.randint(16, (21, 160))
    codes = (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)
    scales = torch.randint(0x7F, (21, 10), dtype=torch.uint8).view(torch.float8_e4m3fn)
    made = BlockWeight.from_nvfp4(codes, scales, factor)
    assert_exact(made.dequantize(), torch.tensor(E2M1)[nibbles] * (scales.float() * factor).repeat_interleave(16, 1))
    back = nvfp4.parts_of(made._row_major())
    assert torch.equal(back[0], codes) and torch.equal(back[1].float(), scales.float())
    assert torch.equal(back[2], torch.as_tensor(factor).flatten().expand(21))


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 8])
def test_codes_are_stored_lowest_bit_first(bits):
    codes = torch.randint(1 << bits, (24,), dtype=torch.uint8)
    number = sum(code << bits * index for index, code in enumerate(codes.tolist()))
    assert bytes(bit_stream.pack(codes, bits).tolist()) == number.to_bytes(3 * bits, "little")
    assert torch.equal(bit_stream.unpack(bit_stream.pack(codes, bits), bits), codes)


@each_type
def test_it_is_stored_copied_and_pickled_whole(tmp_path, type):
    made = random_weight(type)
    safetensors.torch.save_file(made.state_dict(), tmp_path / "weight")
    state = safetensors.torch.load_file(tmp_path / "weight")
    assert sum(tensor.nbytes for tensor in state.values()) <= made._packed().data.nbytes
    other = random_weight("Q4_0")
    other.load_state_dict(state)
    for twin in (
        BlockWeight.from_state_dict(state),
        other,
        pickle.loads(pickle.dumps(made)),
        copy.deepcopy(made).half(),
    ):
        assert twin.type_name == made.type_name
        assert_exact(twin.dequantize(), made.dequantize())
    blank = BlockWeight.from_state_dict(made.to("meta").state_dict())
    assert blank.shape == (21, 512) and blank.device.type == "meta"


@pytest.mark.parametrize("heights", [(32, 16, 5), (5, 21)])
@pytest.mark.parametrize("type", ["Q6_K", "Q4_1", "MXFP4"])
def test_stacking(type, heights):
    parts = [random_weight(type, m) for m in heights]
    assert_exact(weight.stacked(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))
    with pytest.raises(ValueError, match="differ in type"):
        weight.stacked([*parts, random_weight("Q2_K")])


def test_stacking_integers_whose_scales_differ_in_precision():
    parts = [BlockWeight.from_integers(*random_integers(8, 16, 256, 128, each)) for each in (torch.half, torch.float)]
    assert_exact(weight.stacked(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


def test_a_gate_and_an_up_read_as_one_matrix():
    gate, up = random_weight("IQ4_XS", 6), random_weight("Q5_K", 6)
    rows = [part.dequantize()[3 * expert : 3 * expert + 3] for expert in range(2) for part in (gate, up)]
    assert_exact(pickle.loads(pickle.dumps(GateAndUp(gate, up, 2))).dequantize(), torch.cat(rows))


CODES, _, SCALES, ZEROS = random_integers(3, 4, 128, 32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BlockWeight.from_gguf(random_blocks("Q4_0", 2, 32), "TQ1_0"), "the type 'TQ1_0' is unsupported"),
        (lambda: BlockWeight.from_gguf(random_blocks("Q4_0", 2, 32), "Q4_K"), "a row has 18 bytes; Q4_K needs"),
        (lambda: BlockWeight.from_gguf(torch.zeros(2, 18), "Q4_0"), "blocks has dtype float32"),
        (lambda: BlockWeight.from_gguf(random_blocks("Q4_0", 2, 32)[:0], "Q4_0"), "blocks has shape"),
        (lambda: BlockWeight.from_gguf(random_blocks("Q4_0", 2, 64, (1, torch.inf)), "Q4_0"), "NaN or infinite"),
        (lambda: BlockWeight.from_gguf(random_blocks("Q2_K", 2, 256, (torch.nan,)), "Q2_K"), "NaN or infinite"),
        (lambda: BlockWeight.from_gguf(torch.full((2, 17), 255).byte(), "MXFP4"), "NaN or infinite"),
        (lambda: BlockWeight.from_gguf(random_blocks("Q4_0", 2, 32), "Q4_0", torch.zeros(32).int()), "permutation"),
        (lambda: BlockWeight.from_integers(CODES, 4, SCALES), "bits is 4; expected 2, 3 or 8"),
        (lambda: BlockWeight.from_integers(CODES, 2, SCALES), "codes holds 7, which does not fit 2 bits"),
        (lambda: BlockWeight.from_integers(CODES, 3, SCALES, ZEROS | 8), "zeros holds"),
        (lambda: BlockWeight.from_integers(CODES, 3, SCALES[:, :3]), "3 groups over k = 128 are ragged"),
        (lambda: BlockWeight.from_integers(CODES, 3, SCALES.repeat(1, 2)), "of a size that has no kernel"),
        (lambda: BlockWeight.from_integers(CODES, 3, SCALES / 0), "NaN or infinite"),
        (lambda: BlockWeight.from_integers(CODES, 3, torch.rand(4, 4)), "more precision than float16"),
        (lambda: BlockWeight.from_nvfp4(CODES[:, :8], SCALES, 1.0), "k is 16; NVFP4 needs a multiple of 32"),
        (lambda: BlockWeight.from_nvfp4(CODES, torch.full((4, 16), torch.nan).to(torch.float8_e4m3fn), 1.0), "NaN"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("type", lambda name: name.flip(0), "its type is 'k_4q', which this release does not know"),
        ("codes", lambda codes: codes[:, :-4], "which no weight of q4_k has"),
        ("entries", lambda entries: entries[:-1], "entries has shape"),
        ("blocks", lambda blocks: blocks.repeat(1, 4, 1), "which no weight of q4_k has"),
        ("blocks", lambda blocks: blocks | 0x7C, "NaN or infinite"),
        ("order", lambda _: torch.zeros(512).int(), "not a permutation"),
        ("format_version", lambda version: version + 1, "upgrade vllm_rocm"),
    ],
)
def test_a_damaged_state_is_refused(key, spoil, message):
    made = random_weight("Q4_K")
    before = made.dequantize()
    state = made.state_dict()
    with pytest.raises(RuntimeError, match=message):
        made.load_state_dict(state | {key: spoil(state[key])})
    assert_exact(made.dequantize(), before)
