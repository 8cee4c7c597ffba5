"""The methods of AutoRound, Quark and ModelOpt, from their descriptions. tests/writers/ has the tools write them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import assert_same_weights, edit_config, edit_tensors, write_checkpoint
from tests.cli.test_commands import run
from vllm_rocm import load_quantized

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. the checkpoint quantizes")

AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "bits": 4,
    "group_size": 32,
    "sym": False,
    "data_type": "int",
    "iters": 0,
    "model_free": True,
    "autoround_version": "0.16.1",
    "block_name_to_quantize": "model.layers",
    "extra_config": {"lm_head": {"bits": 16, "data_type": "float"}, r".*mlp\.gate$": {"bits": 16, "data_type": "fp"}},
}
INT4 = {"dtype": "uint4", "qscheme": "per_group", "group_size": 32, "ch_axis": -1, "observer_cls": "MinMax"}
MXFP4 = INT4 | {"dtype": "fp4", "scale_format": "e8m0"}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_*"]}}


def quark(weight, **settings):
    export = {"kv_cache_group": [], "min_kv_scale": 0.0, "pack_method": "reorder", "weight_format": "real_quantized"}
    usual = {"quant_method": "quark", "quant_mode": "eager_mode", "version": "0.13", "exclude": ["lm_head"]}
    return usual | {"export": export, "global_quant_config": {"weight": weight, "bias": None}} | settings


def rename_parts(folder, names, change=lambda tensor: tensor):
    changes = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        stem, _, part = key.rpartition(".")
        if part in names:
            changes |= {key: None, f"{stem}.{names[part]}": change(tensor.clone())}
    edit_tensors(folder, changes)


def assert_loads(folder, dense, shape):
    """`explain` reads the same settings, with no tensor to go by."""
    assert_same_weights(load_quantized(folder), dense)
    rows = {
        row["layer"]: row["shape"] for row in run("explain", "--arch", "gfx942", "--config", folder, "--json")["rows"]
    }
    assert (rows["o_proj"], rows["lm_head"]) == (f"128 x 256, {shape}", "96 x 128")


@pytest.mark.parametrize(
    ("kind", "settings", "shape"),
    [
        ("gptq", {}, "groups of 32"),
        ("gptq_v2", {"packing_format": "auto_round"}, "groups of 32"),
        ("gptq_v2", {"packing_format": None, "backend": "auto_round:exllamav2"}, "groups of 32"),
        ("awq", {"packing_format": "auto_round:auto_awq"}, "groups of 32"),
        ("mxfp4", {"packing_format": "auto_round:llm_compressor", "data_type": "mx_fp", "act_bits": 4}, "mxfp4"),
        ("fp8_block", {"data_type": "fp", "bits": 8, "group_size": [128, 128]}, "fp8-block"),
    ],
)
def test_auto_rounds_own_method(tmp_path, kind, settings, shape):
    dense = write_checkpoint(tmp_path, kind)
    edit_config(tmp_path, quantization_config=AUTO_ROUND | settings)
    assert_loads(tmp_path, dense, shape)


@pytest.mark.parametrize("dtype", ["uint4", "int4"])
def test_quarks_int4(tmp_path, dtype):
    """Its words are AWQ's. Signed ones hold each value less 8, in two's complement."""
    dense = write_checkpoint(tmp_path, "awq")
    rename_parts(tmp_path, {"scales": "weight_scale"})
    flipped = (0x88888888 - 2**32) * (dtype == "int4")
    rename_parts(tmp_path, {"qweight": "weight", "qzeros": "weight_zero_point"}, lambda words: words ^ flipped)
    edit_config(tmp_path, quantization_config=quark(INT4 | {"dtype": dtype}, algo_config=[{"name": "awq"}]))
    assert_loads(tmp_path, dense, "groups of 32")


def test_quarks_fp8(tmp_path):
    dense = write_checkpoint(tmp_path, "fp8_channel")
    rename_parts(tmp_path, {"weight_scale": "weight_scale"}, torch.flatten)
    edit_config(tmp_path, quantization_config=quark({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}))
    assert_loads(tmp_path, dense, "fp8")


def test_quarks_mxfp4(tmp_path):
    dense = write_checkpoint(tmp_path, "mxfp4")
    rename_parts(tmp_path, {"weight_packed": "weight"})
    edit_config(tmp_path, quantization_config=quark(MXFP4))
    assert_loads(tmp_path, dense, "mxfp4")


@pytest.mark.parametrize("settings", [None, {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}])
def test_settings_in_a_file_of_their_own(tmp_path, settings):
    dense = write_checkpoint(tmp_path, "fp8_tensor")
    edit_config(tmp_path, quantization_config=settings)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    assert_loads(tmp_path, dense, "fp8")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (AUTO_ROUND | {"bits": 5}, "bits is 5"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 6}}}, "extra_config.lm_head.bits is 6"),
        (AUTO_ROUND | {"data_type": "mx_int"}, "data_type is 'mx_int'"),
        (AUTO_ROUND | {"data_type": "nv_fp"}, "group_size is 32, which is unsupported; expected 16"),
        (AUTO_ROUND | {"packing_format": "auto_round:marlin"}, "packing_format is"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config is unsupported"),
        (quark(INT4, algo_config=[{"name": "rotation", "r4": True}]), "algo_config.r4 is True"),
        (quark(INT4, algo_config=[{"name": "svdquant"}]), "algo_config.name is 'svdquant'"),
        (quark(INT4 | {"dtype": "int8"}), "weight.dtype is 'int8'"),
        (quark(INT4 | {"ch_axis": 0}), "ch_axis is 0"),
        (quark(INT4 | {"zero_point_type": "float32"}), "zero_point_type is 'float32'"),
        (quark(MXFP4 | {"group_size": 16}), "group_size is 16"),
        (quark([MXFP4, INT4]), "quantized in one step"),
        (quark(INT4, export={"weight_format": "fake_quantized"}), "weight_format is 'fake_quantized'"),
        (quark(INT4, layer_quant_config={"*q_proj": {"weight": INT4 | {"dtype": "int4"}}}), "mixes int4 and uint4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ', which is unsupported"),
    ],
)
def test_what_changes_the_maths_is_refused_by_name(tmp_path, settings, message):
    write_checkpoint(tmp_path, "gptq")
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)
