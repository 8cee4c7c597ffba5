"""Quantized experts under other names than their family's dense checkpoints use."""

import re

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import FLOAT_SETTINGS, SETTINGS, edit_config, float_layer, int4_layer
from tests.every_family import logits_of
from tests.models import tiny
from vllm_rocm import load_quantized
from vllm_rocm._transformers.layers.slots import quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. the checkpoint quantizes")

SIZES = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 256}
FAMILIES = {
    "GptOss": SIZES,
    "GraniteMoe": SIZES,
    "Llama4Text": SIZES | {"intermediate_size_mlp": 256},
    "Qwen3Moe": {"moe_intermediate_size": 256},
}
TRANSPOSED = ("GptOss", "Llama4Text")


def write(folder, family, kind, store):
    """Returns the dense model. `store` names the tensors of one projection, given each expert's parts and bias."""
    model = tiny(family, torch.float32, **FAMILIES[family])
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        rows = tensors.pop(name).mT if family in TRANSPOSED else tensors.pop(name)
        bias = tensors.pop(f"{name}_bias").normal_() if family == "GptOss" else None
        tensors |= store(name, rows, bias, lambda matrix: quantize(kind, matrix))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    model.config.save_pretrained(folder)
    edit_config(folder, quantization_config=(SETTINGS | FLOAT_SETTINGS)[kind])
    return model


def quantize(kind, matrix):
    """Gives the matrix values that the format holds."""
    parts, values = (int4_layer if kind in SETTINGS else float_layer)(kind, *matrix.shape)
    matrix.copy_(values)
    return {part: tensor for part, tensor in parts.items() if tensor is not None}


def one_by_one(name, rows, bias, quantize):
    prefix, _, projection = name.rpartition(".")
    half = rows.shape[1] // 2
    halves = (slice(None, half), slice(half, None)) if bias is None else (slice(0, None, 2), slice(1, None, 2))
    layers = dict(zip(("gate_proj", "up_proj"), halves, strict=True)) if "gate" in projection else {projection: ...}
    tensors = {}
    for expert, matrix in enumerate(rows):
        for layer, chosen in layers.items():
            parts = quantize(matrix[chosen]) | ({} if bias is None else {"bias": bias[expert][chosen]})
            tensors |= {f"{prefix}.{expert}.{layer}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def stacked(endings, turned=False):
    def store(name, rows, bias, quantize):
        experts = [quantize(matrix) for matrix in rows]
        stacks = {part: torch.stack([each[part] for each in experts]) for part in experts[0]}
        stacks = {part: stack.mT if turned and stack.dim() == 3 else stack for part, stack in stacks.items()}
        tensors = {name + endings.get(part, f".{part}"): stack for part, stack in stacks.items()}
        return tensors | ({} if bias is None else {f"{name}_bias": bias})

    return store


def assert_loads_and_saves(folder, dense):
    model = load_quantized(folder, torch.float32)
    torch.testing.assert_close(logits_of(model), logits_of(dense), rtol=1e-3, atol=1e-3)
    if quantized_weights(model):
        model.save_pretrained(folder / "saved")
        assert torch.equal(logits_of(load_quantized(folder / "saved")), logits_of(model))
    return model


@pytest.mark.parametrize("kind", ["awq", "compressed_symmetric", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("family", ["GptOss", "GraniteMoe", "Llama4Text"])
def test_experts_one_by_one_with_the_gate_apart(tmp_path, family, kind):
    assert quantized_weights(assert_loads_and_saves(tmp_path, write(tmp_path, family, kind, one_by_one)))


@pytest.mark.parametrize("family", ["GptOss", "GraniteMoe", "Llama4Text"])
def test_experts_that_a_writer_took_apart_and_left_dense(tmp_path, family):
    def store(name, rows, bias, _):
        return one_by_one(name, rows, bias, lambda matrix: {"weight": matrix})

    assert_loads_and_saves(tmp_path, write(tmp_path, family, "awq", store))


@pytest.mark.parametrize(
    ("kind", "endings"),
    [
        ("fp8_block", {"weight": "", "weight_scale_inv": "_scale_inv"}),
        ("fp8_tensor", {"weight": "", "weight_scale": "_weight_scale", "input_scale": "_input_scale"}),
        ("compressed_channel", {"weight": "", "weight_scale": "_scale"}),
        ("mxfp4", {}),
        ("compressed_symmetric", {"weight_packed": "_packed", "weight_scale": "_scale", "weight_shape": "_shape"}),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_all_experts_in_one_tensor(tmp_path, family, kind, endings):
    store = stacked(endings, turned=family in TRANSPOSED and endings.get("weight") == "")
    assert quantized_weights(assert_loads_and_saves(tmp_path, write(tmp_path, family, kind, store)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_naming_that_we_do_not_know_is_unsupported_and_not_missing(tmp_path, family):
    def store(*arguments):
        return {key.replace("_proj", "_matrix"): tensor for key, tensor in one_by_one(*arguments).items()}

    write(tmp_path, family, "awq", store)
    with pytest.raises(ValueError, match="unsupported") as refusal:
        load_quantized(tmp_path)
    assert "is missing" not in str(refusal.value)
