"""fp8 and MXFP4 checkpoints: what loads, and what a loaded model can do."""

import copy
import json
import pickle
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoints import (
    FLOAT_SETTINGS,
    FP8,
    LAYER,
    assert_same_weights,
    compressed_floats,
    edit_config,
    edit_tensors,
    write_checkpoint,
)
from tests.models import error, tiny
from tests.support import assert_exact, launching
from vllm_rocm import BlockWeight, Fp8Weight, Int4Weight, Mxfp4Weight, accelerate, load_quantized, trace
from vllm_rocm._transformers.layers.linears import install_quantized
from vllm_rocm._transformers.layers.slots import quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. the checkpoint quantizes")


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 10, device=model.device)[None]).logits


def assert_values(weights, dense, rtol=1e-6):
    """`dense` is a model of another library's, which may have multiplied in another order."""
    assert len(weights) >= 14
    for name, weight in weights.items():
        theirs = dense.get_submodule(name).weight.float()
        torch.testing.assert_close(weight.dequantize().float(), theirs, rtol=rtol, atol=0)


@pytest.mark.parametrize("kind", FLOAT_SETTINGS)
def test_every_format_loads_without_loss(tmp_path, kind):
    dense = write_checkpoint(tmp_path, kind, "Qwen2", shards=3)
    assert_same_weights(load_quantized(tmp_path), dense)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["fp8_block", "fp8_tensor", "compressed_channel", "mxfp4"])
def test_a_loaded_model_runs_on_our_kernels(one_backend, tmp_path, kind, dtype):
    dense = write_checkpoint(tmp_path, kind).to(one_backend.device)
    model = load_quantized(tmp_path, dtype, one_backend.device)
    with trace() as calls, launching():
        ours = logits(model)
    ops = [call.op for call in calls]
    assert ops.count("mxfp4_gemm" if kind == "mxfp4" else "fp8_weight_gemm") == 14 and "torch" not in ops
    exact = logits(dense.float())
    assert error(ours, exact) <= 1.5 * error(logits(dense.to(dtype)), exact)


def test_a_layer_that_transformers_keeps_in_fp32_keeps_its_codes(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules", ["up_proj"])
    dense = write_checkpoint(tmp_path, "fp8_block")
    assert_same_weights(load_quantized(tmp_path), dense)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu, torch.uint8])
def test_scales_that_are_powers_of_two(tmp_path, dtype):
    write_checkpoint(tmp_path, "fp8_block")
    edit_config(tmp_path, quantization_config=FP8 | {"scale_fmt": "ue8m0"})
    scales = torch.tensor([[2.0**-127], [2.0**-9]])
    stored = scales if dtype == torch.float32 else torch.tensor([[0], [118]], dtype=torch.uint8).view(dtype)
    edit_tensors(tmp_path, {f"{LAYER}.weight_scale_inv": stored})
    assert_exact(load_quantized(tmp_path).get_submodule(LAYER).weight.scales, scales)


ACTIVE = {"input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}}
CHANNEL = FLOAT_SETTINGS["compressed_channel"]
K_SCALE = {"model.layers.0.self_attn.k_scale": torch.ones(1)}


@pytest.mark.parametrize(
    ("settings", "tensors", "values"),
    [
        (CHANNEL, {}, None),
        (compressed_floats(group=ACTIVE, strategy="channel"), {}, "activations"),
        (CHANNEL | {"config_groups": CHANNEL["config_groups"] | {"attention": ACTIVE}}, {}, "activations"),
        (CHANNEL | {"kv_cache_scheme": {"num_bits": 8}}, K_SCALE, "KV cache"),
        ({"quant_method": "fp8"}, K_SCALE | {f"{LAYER}.activation_scale": torch.ones(())}, "activations and KV cache"),
    ],
)
def test_one_warning_names_what_is_no_longer_quantized(tmp_path, settings, tensors, values):
    write_checkpoint(tmp_path, "compressed_channel")
    edit_config(tmp_path, quantization_config=settings)
    edit_tensors(tmp_path, tensors)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_quantized(tmp_path)
    ours = [each for each in caught if "vllm_rocm" in str(each.message)]
    assert len(ours) == bool(values)
    for each in ours:
        assert f"quantizes its {values} too" in str(each.message) and "16 bits" in str(each.message)
        assert each.filename == __file__


def test_block_scales_mean_what_they_do_in_transformers(tmp_path):
    write_checkpoint(tmp_path, "fp8_block", intermediate_size=256)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, quantization_config=config)
    assert_values(quantized_weights(load_quantized(tmp_path)), theirs)


@pytest.mark.parametrize("presets", [["FP8"], ["FP8_DYNAMIC"], ["FP8_BLOCK"], ["MXFP4"], ["MXFP4A16", "FP8_BLOCK"]])
def test_what_compressed_tensors_writes(tmp_path, presets):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = tiny("Llama", torch.float32)
    groups = dict(zip(presets, [["Linear"], ["re:.*self_attn.*proj"]], strict=False))
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in filter(quantization.utils.is_module_quantized, model.modules()):
        layer.weight_scale.data = 2.0 ** torch.randint(-7, -4, layer.weight_scale.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(1)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    assert_values(quantized_weights(load_quantized(tmp_path)), model)


def mixed_model():
    model = transformers.AutoModelForCausalLM.from_config(tiny("Qwen2").config, dtype=torch.bfloat16)
    blocks = Fp8Weight.from_float(torch.randn(128, 160) / 10, block=True)
    codes = Fp8Weight.from_float(torch.randn(128, 256)).codes
    weights = {
        "self_attn.q_proj": Fp8Weight.from_float(torch.randn(256, 128) / 10),
        "self_attn.k_proj": Fp8Weight(codes[:, :128], torch.tensor(0.0003)),
        "self_attn.o_proj": Fp8Weight(codes, torch.rand(128, 2) / 1000),
        "mlp.up_proj": Mxfp4Weight.from_float(torch.randn(160, 128) / 10),
        "mlp.down_proj": blocks,
    }
    for name, weight in weights.items():
        install_quantized(model.model.layers[0].get_submodule(name), weight)
    with pytest.warns(UserWarning, match="5 layers stay fp8 and MXFP4"):
        return accelerate(model, int4=True)


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_tensor", "compressed_channel", "mxfp4"])
def test_a_loaded_checkpoint_saves_over_itself(one_backend, tmp_path, kind):
    dense = write_checkpoint(tmp_path, kind)
    model = load_quantized(tmp_path, device=one_backend.device)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] != "mixed-precision"
    loaded = load_quantized(tmp_path, device=one_backend.device)
    assert_same_weights(loaded, dense)
    assert_exact(logits(loaded), logits(model))


def test_mixed_formats_save_and_compressed_tensors_reads_them(tmp_path):
    model = mixed_model()
    model.save_pretrained(tmp_path)
    loaded = load_quantized(tmp_path)
    assert_exact(logits(loaded), logits(model))
    weights = quantized_weights(loaded)
    assert {type(weight) for weight in weights.values()} == {BlockWeight, Fp8Weight, Int4Weight, Mxfp4Weight}
    pytest.importorskip("compressed_tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    logits(theirs)  # It decompresses at its first call.
    assert_values(weights, theirs, rtol=2**-7)  # It rounds the scales to bf16, and then the products.


def test_a_short_group_is_refused_before_anything_is_written(tmp_path):
    write_checkpoint(tmp_path, "compressed_group")
    with pytest.raises(ValueError, match="down_proj: the last group of each row is short"):
        load_quantized(tmp_path).save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["fp8_block", "mxfp4"])
def test_copies_and_casts(one_backend, tmp_path, kind):
    write_checkpoint(tmp_path, kind)
    model = load_quantized(tmp_path, device=one_backend.device)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_exact(logits(other), logits(model))
    stored = load_file(tmp_path / "model.safetensors")
    scales = model.bfloat16().get_submodule(LAYER).weight.scales
    assert torch.equal(scales.cpu(), stored[f"{LAYER}.{'weight_scale' if kind == 'mxfp4' else 'weight_scale_inv'}"])


def test_only_a_dense_head_is_resized(tmp_path):
    write_checkpoint(tmp_path, "fp8_channel")
    assert load_quantized(tmp_path).resize_token_embeddings(100, mean_resizing=False).num_embeddings == 100
    head = Fp8Weight.from_float(torch.randn(96, 128))
    edit_tensors(tmp_path, {"lm_head.weight": head.codes, "lm_head.weight_scale": head.scales})
    with pytest.raises(ValueError, match="the head is fp8"):
        load_quantized(tmp_path).resize_token_embeddings(100)
