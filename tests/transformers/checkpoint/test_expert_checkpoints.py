"""Checkpoints with quantized experts: loading, saving, and what is refused."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import FLOAT_SETTINGS, SETTINGS, edit_config, edit_tensors, float_layer, int4_layer
from tests.kernels.moe.layers import PRODUCTS
from tests.models import error, tiny
from tests.support import assert_exact, launching
from vllm_rocm import Fp8Weight, Mxfp4Weight, accelerate, load_quantized, trace
from vllm_rocm._transformers.layers.slots import quantized_weights
from vllm_rocm._weights.quantized import QuantizedWeight

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. the checkpoint quantizes")

KINDS = [kind for kind in (*SETTINGS, *FLOAT_SETTINGS) if "act_order" not in kind]
EXPERT = "model.layers.1.mlp.experts.2.up_proj"
GPT_OSS_EXPERTS = "model.layers.1.mlp.experts"


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 10, device=model.device)[None]).logits


def write(folder, kind, family="Qwen3Moe", quantized=r"\.experts\.\d", **changes):
    """Quantizes the layers of transformers' own checkpoint. Returns its dense twin, as transformers loads that."""
    tiny(family, torch.float16, **changes).save_pretrained(folder)
    dense = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    packed = {}
    for name, tensor in dense.items():
        if not re.search(quantized, name):
            packed[name] = tensor
            continue
        parts, values = (int4_layer if kind in SETTINGS else float_layer)(kind, *tensor.shape)
        dense[name] = values.float()
        packed |= {name.removesuffix("weight") + part: t.contiguous() for part, t in parts.items() if t is not None}
    return _write_both(folder, dense, packed, (SETTINGS | FLOAT_SETTINGS)[kind])


def _write_both(folder, dense, packed, settings):
    save_file(dense, folder / "model.safetensors")
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, disable_mmap=True)
    save_file(packed, folder / "model.safetensors")
    edit_config(folder, quantization_config=settings)
    return twin


def write_gpt_oss(folder):
    model = tiny("GptOss")
    model.save_pretrained(folder)
    dense = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    packed = dict(dense)
    for name in [name for name in dense if name.endswith("_proj") and "experts" in name]:
        experts, k, m = packed.pop(name).shape
        parts, values = float_layer("mxfp4", experts * m, k)
        dense[name] = values.view(experts, m, k).mT.contiguous()
        dense[f"{name}_bias"].normal_()
        packed[f"{name}_blocks"] = parts["weight_packed"].view(experts, m, -1, 16)
        packed[f"{name}_scales"] = parts["weight_scale"].view(experts, m, -1)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _write_both(folder, dense, packed, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})


def assert_same_experts(model, twin):
    weights = quantized_weights(model)
    assert weights
    for name, weight in weights.items():
        theirs = twin.get_parameter(name).detach()
        theirs = theirs.mT if twin.config.model_type == "gpt_oss" else theirs
        assert_exact(weight._packed().dequantize(torch.float32).cpu(), theirs.flatten(0, 1))


def assert_saves_exactly(model, folder):
    model.save_pretrained(folder)
    torch.testing.assert_close(_bits(load_quantized(folder)), _bits(model), rtol=0, atol=0)


def _bits(model):
    return {name: t.view(torch.uint8) if t.itemsize == 1 else t for name, t in model.cpu().state_dict().items()}


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_loads_as_transformers_stacks_it_and_saves_exactly(tmp_path, monkeypatch, kind):
    twin = write(tmp_path, kind, moe_intermediate_size=256 if kind == "compressed_group" else 160)
    with monkeypatch.context() as patches:
        patches.setattr(QuantizedWeight, "_dense", None)
        model = load_quantized(tmp_path)
    assert len(quantized_weights(model)) == 4
    assert_same_experts(model, twin)
    assert_saves_exactly(model, tmp_path / "saved")


def test_whole_blocks_of_fp8_stay_blocks(tmp_path):
    twin = write(tmp_path, "fp8_block", moe_intermediate_size=256)
    model = load_quantized(tmp_path)
    weight = model.model.layers[0].mlp.experts.gate_up_proj
    assert isinstance(weight, Fp8Weight) and weight.scales.shape == (12, 1)
    assert_same_experts(model, twin)
    assert_saves_exactly(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("family", "kind"), [("Mixtral", "awq"), ("Glm4Moe", "fp8_block"), ("Qwen3Moe", "gptq"), ("GptOss", None)]
)
def test_a_loaded_model_runs_on_our_kernels(one_backend, tmp_path, family, kind):
    twin = write(tmp_path, kind, family) if kind else write_gpt_oss(tmp_path)
    model = load_quantized(tmp_path, device=one_backend.device)
    assert_same_experts(model, twin)
    with trace() as calls, launching(*PRODUCTS):
        ours = logits(model)
    assert not [call.reason for call in calls if call.op == "torch"]
    exact = logits(twin.to(one_backend.device))
    assert error(ours, exact) <= 1.5 * error(logits(twin.to(model.dtype)), exact)


def test_mixtrals_experts_are_saved_under_their_own_names(tmp_path):
    write(tmp_path, "compressed_symmetric", "Mixtral")
    load_quantized(tmp_path).save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    torch.testing.assert_close(saved, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_compressed_tensors_matches_and_unpacks_what_is_saved(tmp_path):
    from compressed_tensors.compressors import unpack_from_int32
    from compressed_tensors.utils.match import match_name

    write(tmp_path, "compressed_symmetric")
    model = load_quantized(tmp_path)
    model.save_pretrained(tmp_path / "saved")
    (group,) = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["config_groups"].values()
    assert any(match_name(EXPERT, target) for target in group["targets"])
    assert not any(match_name("model.layers.1.mlp.gate", target) for target in group["targets"])
    saved = load_file(tmp_path / "saved/model.safetensors")
    steps = unpack_from_int32(saved[f"{EXPERT}.weight_packed"], 4, saved[f"{EXPERT}.weight_shape"].tolist())
    ours = model.model.layers[1].mlp.experts.gate_up_proj.dequantize()[-96:]
    assert_exact(ours, steps * saved[f"{EXPERT}.weight_scale"].repeat_interleave(32, 1))


def test_gpt_osss_mxfp4_is_read_and_written_as_transformers_reads_it(tmp_path):
    write_gpt_oss(tmp_path)
    edit_config(tmp_path, dtype=None)
    model = load_quantized(tmp_path)
    assert model.dtype == torch.bfloat16 and isinstance(model.get_submodule(GPT_OSS_EXPERTS).down_proj, Mxfp4Weight)
    assert_saves_exactly(model, tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        settings = transformers.Mxfp4Config(dequantize=True)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
        assert_same_experts(model, theirs.float())


@pytest.mark.filterwarnings("ignore:vllm_rocm. 4 layers stay MXFP4")
@pytest.mark.parametrize("source", ["dense", "mxfp4"])
def test_gpt_oss_with_int4_layers_saves_exactly(tmp_path, source):
    write_gpt_oss(tmp_path)
    model = tiny("GptOss") if source == "dense" else load_quantized(tmp_path)
    assert_saves_exactly(accelerate(model, int4=True), tmp_path / "saved")


def test_one_projection_may_be_dense_and_a_quantized_router_is_made_dense(tmp_path):
    twin = write(tmp_path, "gptq", quantized=r"experts\.\d\.down|mlp\.gate\.", num_experts=8)
    model = load_quantized(tmp_path)
    assert_same_experts(model, twin)
    for name in ("gate.weight", "experts.gate_up_proj"):
        assert_exact(*(each.model.layers[0].mlp.get_parameter(name).detach() for each in (model, twin)))
    assert_saves_exactly(model, tmp_path / "saved")


def test_plain_column_groups_and_biases_of_zeros_are_no_obstacle(tmp_path):
    twin = write(tmp_path, "gptq")
    extras = {}
    for name, words in load_file(tmp_path / "model.safetensors").items():
        if name.endswith("qweight"):
            extras[name.replace("qweight", "g_idx")] = torch.arange(8 * len(words), dtype=torch.int32) // 32
            extras[name.replace("qweight", "bias")] = torch.zeros(words.shape[1])
    edit_tensors(tmp_path, extras)
    assert_same_experts(load_quantized(tmp_path), twin)


@pytest.mark.parametrize("kind", ["gptq_act_order", "compressed_act_order"])
def test_act_order_is_refused_by_name(tmp_path, kind):
    write(tmp_path, kind)
    with pytest.raises(ValueError, match="g_idx has act-order, which is unsupported for experts"):
        load_quantized(tmp_path)


PARTS = ("weight_packed", "weight_scale", "weight_shape")
DAMAGE = {
    f"the tensor {EXPERT}.weight_scale is missing": {f"{EXPERT}.weight_scale": None},
    "is missing; the experts of a layer must all be stored alike": {f"{EXPERT}.{part}": None for part in PARTS}
    | {f"{EXPERT}.weight": torch.zeros(96, 128)},
    f"{EXPERT}.weight_scale differs from": {f"{EXPERT}.weight_scale": torch.ones(96, 2).half()},
    "gate_up_proj: scales holds NaN": {f"{EXPERT}.weight_scale": torch.full((96, 4), torch.nan).half()},
    f"{EXPERT}.weight_shape is not": {f"{EXPERT}.weight_shape": torch.tensor([128, 96])},
    f"{EXPERT} has a bias": {f"{EXPERT}.bias": torch.ones(96)},
    "has more experts than the 3": {EXPERT.replace(".2.", ".3.") + ".weight_scale": torch.ones(96, 4).half()},
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_with_its_cause(tmp_path, message):
    write(tmp_path, "compressed_symmetric")
    edit_tensors(tmp_path, DAMAGE[message])
    with pytest.raises(ValueError, match=re.escape(message)):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu"}, "unsupported where the experts' activation"),
        ({"moe_intermediate_size": 256}, "config.json"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, message):
    write(tmp_path, "awq")
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "down_proj_scales is missing"),
        (torch.zeros(2, 5, 128, dtype=torch.uint8), r"down_proj.* not MXFP4: scales has shape \[5, 128\]"),
        (torch.full((2, 128, 5), 255, dtype=torch.uint8), "stands for NaN"),
    ],
)
def test_damaged_mxfp4_blocks_are_refused(tmp_path, tensor, message):
    write_gpt_oss(tmp_path)
    edit_tensors(tmp_path, {f"{GPT_OSS_EXPERTS}.down_proj_scales": tensor})
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)
