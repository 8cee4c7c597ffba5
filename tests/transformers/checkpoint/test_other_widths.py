"""Checkpoints of 2, 3 and 8 bits and of NVFP4. tests/writers/ has their own tools write them."""

import json
import re
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import GPTQ, LAYER, compressed, compressed_floats, edit_config, edit_tensors, float_layer
from tests.cli.test_commands import run
from tests.every_family import logits_of
from tests.generation import assert_as_accurate, fused, prompt
from tests.models import tiny
from tests.other_widths import integer_layer, nvfp4_layer, stream
from tests.support import assert_exact
from tests.transformers.checkpoint.test_expert_checkpoints import assert_saves_exactly
from tests.transformers.checkpoint.test_writers_methods import AUTO_ROUND
from vllm_rocm import BlockWeight, load_quantized
from vllm_rocm._transformers.checkpoint import skipped
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. the checkpoint quantizes")

IN_BYTES = {"format": "int-quantized"}
INT8_INPUTS = {"input_activations": {"num_bits": 8, "type": "int", "dynamic": True, "strategy": "token"}}
NVFP4 = compressed_floats("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16)
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
AUTO_ROUND_NVFP4 = {"data_type": "nv_fp", "group_size": 16, "packing_format": "auto_round:llm_compressor"}


def integer_kinds(bits):
    gptq = GPTQ | {"bits": bits}
    return {
        f"gptq {bits}": (gptq, partial(integer_layer, "gptq", bits)),
        f"gptq {bits} symmetric": (gptq | {"sym": True}, partial(integer_layer, "gptq", bits, symmetric=True)),
        f"gptq_v2 {bits}": (gptq | {"checkpoint_format": "gptq_v2"}, partial(integer_layer, "gptq_v2", bits)),
        f"auto-round {bits}": (AUTO_ROUND | {"bits": bits}, partial(integer_layer, "gptq", bits)),
        f"compressed {bits}": (compressed(num_bits=bits, symmetric=False), partial(integer_layer, "words", bits)),
    }


# The settings, and what makes a layer from m and k.
KINDS = {
    **integer_kinds(2),
    **integer_kinds(3),
    **integer_kinds(8),
    "W8A16": (compressed(num_bits=8), partial(integer_layer, "words", 8, symmetric=True)),
    "W8A8": (
        compressed(INT8_INPUTS, num_bits=8, strategy="channel", group_size=None) | IN_BYTES,
        lambda m, k: integer_layer("bytes", 8, m, k, k, symmetric=True),
    ),
    "W8A8 by tensor": (
        compressed(INT8_INPUTS, num_bits=8, strategy="tensor", group_size=None, symmetric=False) | IN_BYTES,
        partial(integer_layer, "bytes", 8, group=None),
    ),
    "W4A8": (compressed(INT8_INPUTS) | IN_BYTES, partial(integer_layer, "bytes", 4, symmetric=True)),
    "nvfp4": (NVFP4, partial(nvfp4_layer, "compressed")),
    "auto-round nvfp4": (AUTO_ROUND | AUTO_ROUND_NVFP4, partial(nvfp4_layer, "compressed")),
    "modelopt nvfp4": (MODELOPT, partial(nvfp4_layer, "modelopt")),
}


def write(folder, settings, make_layer, family="Llama", attention=None, **sizes):
    """Returns the dense twin, in fp32. `attention` makes the attention's layers, if they differ."""
    tiny(family, torch.float16, **sizes).save_pretrained(folder)
    dense = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    packed = dict(dense)
    for name in [name for name in dense if re.search(r"_proj\w*\.weight$", name)]:
        parts, dense[name] = (attention if attention and "attn" in name else make_layer)(*packed.pop(name).shape)
        packed |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    save_file(dense, folder / "model.safetensors")
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, disable_mmap=True)
    save_file(packed, folder / "model.safetensors")
    edit_config(folder, quantization_config=settings)
    return twin.requires_grad_(False)


def assert_same_values(model, twin, count=14):
    weights = quantized_weights(model)
    assert len(weights) == count
    for name, weight in weights.items():
        assert_exact(weight._packed().dequantize(torch.float32).cpu(), Slot.named(twin, name).matrix())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("family", "count"), [("Llama", 14), ("Qwen3Moe", 12)])
def test_it_loads_and_saves_exactly(tmp_path, kind, family, count):
    twin = write(tmp_path, *KINDS[kind], family)
    model = load_quantized(tmp_path)
    assert_same_values(model, twin, count)
    assert_saves_exactly(model, tmp_path / "saved")


@pytest.mark.parametrize("kind", ["gptq 2", "gptq 3", "W8A8", "nvfp4"])
@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe", "DeepseekV3"])
def test_the_fused_decoder_takes_it(one_backend, tmp_path, kind, family):
    twin = write(tmp_path, *KINDS[kind], family).to(one_backend.device, torch.float16)
    model = load_quantized(tmp_path, device=one_backend.device)
    assert_as_accurate(fused(model, prompt(one_backend.device, 3), 3), twin)


@pytest.mark.parametrize("kind", ["gptq 2", "gptq 3", "gptq 8", "W8A8", "W8A8 by tensor", "modelopt nvfp4"])
def test_transformers_reads_what_is_saved(tmp_path, kind):
    twin = write(tmp_path, *KINDS[kind])
    load_quantized(tmp_path, torch.bfloat16).save_pretrained(tmp_path / "saved")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    logits_of(theirs)  # It decompresses at its first call.
    for name, layer in twin.named_modules():
        if name.endswith("_proj"):  # It rounds the scale and the product to bf16.
            torch.testing.assert_close(theirs.get_submodule(name).weight.float(), layer.weight, rtol=2**-6, atol=0)


@pytest.mark.parametrize("kind", ["W8A8", "W4A8", "modelopt nvfp4"])
def test_a_warning_says_that_activations_run_in_16_bits(tmp_path, kind):
    write(tmp_path, *KINDS[kind])
    with pytest.warns(UserWarning, match="quantizes its activations too.* runs at 16 bits"):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("gptq 3", "int3 in groups of 32"), ("W8A8", "int8 in groups of 256"), ("modelopt nvfp4", "nvfp4")],
)
def test_explain_reads_the_settings(tmp_path, kind, shape):
    write(tmp_path, *KINDS[kind])
    rows = run("explain", "--arch", "gfx942", "--config", tmp_path, "--json")["rows"]
    assert {row["shape"] for row in rows if row["layer"] == "o_proj"} == {f"128 x 256, {shape}"}


def beside(settings, other):
    attention = other["config_groups"]["group_0"] | {"targets": ["re:.*attn.*"], "format": other["format"]}
    groups = {"group_0": settings["config_groups"]["group_0"] | {"format": settings["format"]}, "group_1": attention}
    return settings | {"format": "mixed-precision", "config_groups": groups}


def gptq_layer(bits):
    return partial(integer_layer, "gptq", bits)


MIXED_MODELOPT = {"model.layers.0.mlp": {"quant_algo": "NVFP4"}, "model.layers.0.self_attn": {"quant_algo": "FP8"}}
MIXES = {
    "gptq": (GPTQ | {"dynamic": {"+:.*attn.*": {"bits": 8}}}, gptq_layer(4), gptq_layer(8)),
    "auto-round": (AUTO_ROUND | {"bits": 2, "extra_config": {".*attn.*": {"bits": 3}}}, gptq_layer(2), gptq_layer(3)),
    "int4 and int8": (
        beside(compressed(symmetric=False), KINDS["W8A16"][0]),
        partial(integer_layer, "words", 4),
        KINDS["W8A16"][1],
    ),
    "W4A8 and W8A8": (beside(KINDS["W4A8"][0], KINDS["W8A8"][0]), KINDS["W4A8"][1], KINDS["W8A8"][1]),
    "nvfp4 and mxfp4": (
        beside(NVFP4, compressed_floats("mxfp4-pack-quantized", num_bits=4, group_size=32)),
        KINDS["nvfp4"][1],
        partial(float_layer, "mxfp4"),
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_MODELOPT},
        KINDS["modelopt nvfp4"][1],
        partial(float_layer, "fp8_tensor"),
    ),
}


@pytest.mark.parametrize("mix", MIXES)
def test_layers_may_differ_in_format_and_an_mtp_layer_keeps_its_own(tmp_path, mix):
    settings, in_the_mlp, in_attention = MIXES[mix]
    twin = write(tmp_path, settings, in_the_mlp, attention=in_attention)
    parts, values = in_attention(64, 128)
    edit_tensors(tmp_path, {f"mtp.self_attn.q_proj.{part}": tensor for part, tensor in parts.items()})
    with pytest.warns(UserWarning, match="has no place for"):
        for folder in (tmp_path, tmp_path / "saved"):
            model = load_quantized(folder)
            assert_same_values(model, twin)
            assert_exact(skipped.kept_by(model).weights["mtp.self_attn.q_proj"].dequantize().float(), values)
            model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_act_order_loads_and_is_not_saved(tmp_path, bits):
    twin = write(
        tmp_path, GPTQ | {"bits": bits, "desc_act": True}, partial(integer_layer, "gptq", bits, act_order=True)
    )
    model = load_quantized(tmp_path)
    assert_same_values(model, twin)
    with pytest.raises(ValueError, match="act-order"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("release", ["2.2.0", "6.0.3", "7.0.0"])
@pytest.mark.parametrize("bits", [2, 3, 8])
def test_gptqmodels_zero_points_of_version_1(tmp_path, bits, release):
    """It subtracts from whole words, and for 3 bits before release 7, a pattern of fours where ones belong."""
    by_word = bits != 3 or release != "7.0.0"

    def make_layer(m, k):
        parts, values = integer_layer("gptq_v2" if by_word else "gptq", bits, m, k)
        if by_word and bits == 3:
            parts["qzeros"] -= stream(torch.ones(1, 32), 3).flip(1).repeat(1, m // 32)
        elif by_word:
            parts["qzeros"] -= stream(torch.ones(1, m), bits)
        return parts, values

    twin = write(tmp_path, GPTQ | {"bits": bits, "meta": {"quantizer": [f"gptqmodel:{release}"]}}, make_layer)
    assert_same_values(load_quantized(tmp_path), twin)


def test_float32_scales_are_exact_from_groups_of_128_and_else_rounded_with_a_warning(tmp_path):
    twin = write(tmp_path, *KINDS["W8A16"])
    codes = twin.get_submodule(LAYER).weight / load_file(tmp_path / "model.safetensors")[
        f"{LAYER}.weight_scale"
    ].repeat_interleave(32, 1)
    scales = 1e-7 * (1 + torch.rand(160, 4))
    edit_tensors(tmp_path, {f"{LAYER}.weight_scale": scales[:, :1].contiguous()})
    model = load_quantized(tmp_path)
    assert_exact(model.get_submodule(LAYER).weight.dequantize(), codes * scales[:, :1])
    assert_saves_exactly(model, tmp_path / "saved")
    edit_tensors(tmp_path, {f"{LAYER}.weight_scale": scales})
    with pytest.warns(UserWarning, match="rounded to float16's precision"):
        values = load_quantized(tmp_path).get_submodule(LAYER).weight.dequantize()
    torch.testing.assert_close(values, codes * scales.repeat_interleave(32, 1), rtol=5e-4, atol=0)


def test_a_short_last_group(tmp_path):
    def make_layer(m, k):
        parts, values = integer_layer("words", 8, m, k + -k % 128, 128, symmetric=True)
        cut = {"weight_packed": parts["weight_packed"][:, : k // 4].contiguous(), "weight_shape": torch.tensor([m, k])}
        return parts | cut, values[:, :k].contiguous()

    twin = write(tmp_path, compressed(num_bits=8, group_size=128), make_layer)
    assert_same_values(load_quantized(tmp_path), twin)


def test_modelopts_stacks_are_turned(tmp_path):
    twin = tiny("GptOss", torch.float32, intermediate_size=256)  # A stack of down_proj's codes is then square.
    twin.save_pretrained(tmp_path)
    changes = {}
    for name, stack in twin.named_parameters():
        if name.endswith("_proj"):
            experts, k, m = stack.shape
            parts, values = nvfp4_layer("modelopt", experts * m, k)
            stack.copy_(values.view(experts, m, k).mT)
            codes, scales = (parts[part].view(experts, m, -1).mT.contiguous() for part in ("weight", "weight_scale"))
            changes |= {name: codes, f"{name}_weight_scale": scales, f"{name}_weight_scale_2": parts["weight_scale_2"]}
    edit_tensors(tmp_path, changes)
    edit_config(tmp_path, quantization_config=MODELOPT)
    model = load_quantized(tmp_path)
    assert_same_values(model, twin, 4)
    assert_saves_exactly(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("nvfp4", {"weight_global_scale": None}, "weight_global_scale is missing"),
        ("nvfp4", {"weight_global_scale": torch.zeros(1)}, "weight_global_scale holds zero"),
        ("nvfp4", {"weight_global_scale": torch.full((1,), torch.inf)}, "NaN or infinity"),
        ("nvfp4", {"weight_global_scale": torch.ones(2)}, r"weight_global_scale has shape \[2\]"),
        ("nvfp4", {"weight_scale": torch.ones(160, 8).byte()}, "weight_scale has dtype uint8"),
        ("nvfp4", {"weight_scale": torch.full((160, 8), torch.nan).to(torch.float8_e4m3fn)}, "NaN"),
        ("modelopt nvfp4", {"weight_scale_2": None}, "weight_scale_2 is missing"),
        ("modelopt nvfp4", {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale is unsupported"),
        ("gptq 3", {"qweight": torch.ones(16, 160).int()}, "another bit width than 3: its tensors hold 4 bits"),
        ("gptq 3", {"qzeros": torch.ones(4, 20).int()}, "qzeros has shape"),
        ("gptq 8", {"scales": torch.full((4, 160), torch.inf).half()}, "NaN or infinite"),
        ("gptq 8 symmetric", {"qzeros": stream(torch.full((4, 160), 128), 8)}, "reads as 129, not 128"),
        ("W8A16", {"weight_zero_point": torch.ones(40, 4).int()}, "symmetric is true"),
        ("W4A8", {"weight": torch.full((160, 128), 8, dtype=torch.int8)}, "more than 4 bits"),
        ("W8A8", {"weight_scale": None}, "weight_scale is missing"),
    ],
)
def test_damage_is_refused_with_its_cause(tmp_path, kind, changes, message):
    write(tmp_path, *KINDS[kind])
    edit_tensors(tmp_path, {f"{LAYER}.{part}": tensor for part, tensor in changes.items()})
    with pytest.raises(ValueError, match=f"up_proj.*{message}"):
        load_quantized(tmp_path)


def test_what_no_checkpoint_holds_is_refused_before_anything_is_written(tmp_path):
    write(tmp_path, *KINDS["nvfp4"])
    model = load_quantized(tmp_path)
    parts, _ = nvfp4_layer("modelopt", 160, 128)
    weights = {
        "one factor": BlockWeight.from_nvfp4(parts["weight"], parts["weight_scale"], torch.rand(160)),
        "does not hold q8_0": BlockWeight.from_gguf(torch.zeros(160, 4 * 34, dtype=torch.uint8), "Q8_0"),
    }
    for message, weight in weights.items():
        Slot.named(model, LAYER).install(weight)
        with pytest.raises(ValueError, match=f"can't save {LAYER}: .*{message}"):
            model.save_pretrained(tmp_path / "saved")
        assert not (tmp_path / "saved").exists()


def test_what_compressed_tensors_wrote_is_saved_as_it_was(tmp_path):
    for kind in ("compressed 3", "W8A16"):
        write(tmp_path / kind, *KINDS[kind])
        load_quantized(tmp_path / kind).save_pretrained(tmp_path / "saved")
        files = (load_file(tmp_path / folder / "model.safetensors") for folder in ("saved", kind))
        torch.testing.assert_close(*files, rtol=0, atol=0)
        (group,) = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"][
            "config_groups"
        ].values()
        assert group["weights"].items() <= KINDS[kind][0]["config_groups"]["group_0"]["weights"].items()
