"""`load_quantized`: what is refused, and with which cause."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import AWQ, GPTQ, LAYER, compressed, edit_config, edit_tensors, write_checkpoint
from vllm_rocm import load_quantized
from vllm_rocm._transformers.checkpoint import skeleton


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "no quantization_config"),
        ("gptq", "expected a JSON object"),
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ({"quant_method": "fp8"}, "qweight is quantized, and config.json's quantization_config does not describe it"),
        (GPTQ | {"bits": 5}, "bits is 5"),
        (GPTQ | {"bits": 8}, "another bit width than 8: its tensors hold 4 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "is marlin"),
        (GPTQ | {"desc_act": True}, "g_idx is missing"),
        (GPTQ | {"desc_act": "no"}, "expected true or false"),
        (AWQ | {"bits": 3}, "bits is 3"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ, "_proj: scales has shape"),
        (compressed(num_bits=6), "num_bits is 6"),
        (compressed(type="float"), "pack-quantized, which is unsupported for its weights of type 'float'"),
        (GPTQ | {"rotation": "hadamard"}, "the setting rotation is unsupported"),
        (GPTQ | {"meta": {"rotation": "hadamard"}}, "the setting meta.rotation is unsupported"),
        (compressed(), "qweight is quantized, and config.json's quantization_config does not describe it"),
        (GPTQ | {"adapter": {"rank": 8}}, "the setting adapter is unsupported"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16', which is unsupported"),
        (GPTQ | {"dynamic": {"+:.*": {"rotation": "random"}}}, "rotation is unsupported"),
        (compressed(block_structure=[2, 2]), "block_structure is unsupported"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_settings_that_are_refused(tmp_path, settings, message):
    write_checkpoint(tmp_path, "gptq")
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAYER}.weight_zero_point": None}, "up_proj.weight_zero_point is missing"),
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"model.norm.weight": torch.ones(3)}, r"is float32 \[3\]"),
        ({"model.norm.weight": torch.full((128,), 1e6)}, "NaN or infinity as float16"),
        ({f"{LAYER}.weight_scale": torch.full((160, 4), torch.nan)}, "up_proj: scales holds NaN"),
        ({f"{LAYER}.\x1b[2J": torch.ones(1)}, r"\\x1b\[2J is unsupported in a quantized layer"),
        ({f"{LAYER}.bias": torch.ones(160)}, "has a bias"),
        (
            {
                f"{LAYER}.weight_packed": torch.ones(160, 32, dtype=torch.int32),
                f"{LAYER}.weight_g_idx": torch.arange(256) // 64,
            },
            "another bit width",
        ),
    ],
)
def test_tensors_that_are_refused(tmp_path, changes, message):
    write_checkpoint(tmp_path, "compressed_act_order")
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path, torch.float16)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model-1.safetensors", lambda data: data[:-1], "model-1.safetensors is damaged"),
        ("model-1.safetensors", None, "lists model-1.safetensors"),
        ("model.safetensors.index.json", lambda data: b"{}", "no weight_map"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"lama"'), "model_type is 'lama'"),
        ("config.json", lambda data: data.replace(b": 160", b': "many"'), "can't build"),
        ("config.json", lambda data: data.replace(b'"silu"', b'"SILU"'), "does not know 'SILU'"),
        ("config.json", lambda data: data.replace(b'layers": 2', b'layers": 1000000'), "over the limit of 4096"),
        ("config.json", lambda data: data + b" " * 2**24, "over the limit of 16777216 bytes"),
    ],
)
def test_damaged_files(tmp_path, name, damage, message):
    write_checkpoint(tmp_path, "gptq", shards=2)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if damage:
        (tmp_path / name).write_bytes(damage(data))
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


def test_symmetric_zero_points_under_the_wrong_label(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    zeros = {name: t for name, t in load_file(tmp_path / "model.safetensors").items() if name.endswith("qzeros")}
    edit_tensors(tmp_path, {name: torch.full_like(t, 0x88888888 - 2**32) for name, t in zeros.items()})
    edit_config(tmp_path, quantization_config=GPTQ | {"sym": True})
    with pytest.raises(ValueError, match="sym is true, and every zero point reads as 9"):
        load_quantized(tmp_path)


def test_two_files_that_disagree(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    edit_config(tmp_path, quantization_config=GPTQ | {"checkpoint_format": "gptq"})
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ | {"checkpoint_format": "gptq_v2"}))
    with pytest.raises(ValueError, match="config.json says .* is gptq, and quantize_config.json says gptq_v2"):
        load_quantized(tmp_path)


def test_a_6_bit_layer_under_dynamic(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    edit_config(tmp_path, quantization_config=GPTQ | {"dynamic": {r"+:.*\.1\.mlp\.up_proj": {"bits": 6}}})
    wide = {"qweight": torch.ones(24, 160, dtype=torch.int32), "qzeros": torch.ones(4, 30, dtype=torch.int32)}
    edit_tensors(tmp_path, {f"{LAYER}.{part}": t for part, t in wide.items()})
    with pytest.raises(ValueError, match=r"dynamic.*up_proj.*bits is 6"):
        load_quantized(tmp_path)


@pytest.mark.parametrize("content", ["{", "[]", '{"eos_token_id": "end"}', '{"max_new_tokens": -1}'])
def test_a_bad_generation_config(tmp_path, content):
    write_checkpoint(tmp_path, "gptq")
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(ValueError, match="generation_config.json"):
        load_quantized(tmp_path)


def test_a_folder_of_gguf_files(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(ValueError, match="no config.json; to load a GGUF file, name it, as in .*model.gguf"):
        load_quantized(tmp_path)


def test_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load_quantized(tmp_path / "nothing")
    with pytest.raises(ValueError, match="device or device_map, not both"):
        load_quantized(tmp_path, device="cpu", device_map="auto")
    with pytest.raises(ValueError, match="dtype is torch.int8"):
        load_quantized(tmp_path, torch.int8)


def test_counts_of_labels_and_of_modules_have_limits(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "gptq")
    monkeypatch.setattr(skeleton, "MAX_MODULES", 20)
    with pytest.raises(ValueError, match="more modules than the limit of 20"):
        load_quantized(tmp_path)
    edit_config(tmp_path, num_labels=5000)
    with pytest.raises(ValueError, match="num_labels is 5000"):
        load_quantized(tmp_path)


@pytest.mark.parametrize(("key", "value"), [("no_repeat_ngram_size", "2"), ("suppress_tokens", "a"), ("min_p", [1])])
def test_a_generation_setting_of_the_wrong_type(tmp_path, key, value):
    write_checkpoint(tmp_path, "gptq")
    (tmp_path / "generation_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(ValueError, match=f"generation_config.json's {key}"):
        load_quantized(tmp_path)
