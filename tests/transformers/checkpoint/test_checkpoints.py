"""`load_quantized`: what loads."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.checkpoints import (
    GPTQ,
    LAYER,
    SETTINGS,
    assert_same_weights,
    edit_config,
    edit_tensors,
    packed,
    write_checkpoint,
)
from tests.int4_formats import Quantized
from tests.models import FAMILIES, error, multimodal
from tests.support import assert_exact, launching, run_python
from vllm_rocm import Int4Weight, load_quantized, trace


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", SETTINGS)
def test_every_format_loads_without_loss(tmp_path, kind, shards):
    dense = write_checkpoint(tmp_path, kind, "Qwen2", shards)
    assert_same_weights(load_quantized(tmp_path), dense)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_model_runs_on_our_kernels(one_backend, tmp_path, family):
    dense = write_checkpoint(tmp_path, "gptq_act_order", family).to(one_backend.device)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    model = load_quantized(str(tmp_path), device=one_backend.device)
    ids = torch.randint(96, (1, 9))
    ids = ids.to(one_backend.device)
    with trace() as calls, launching():
        ours = model(ids).logits
    ops = [call.op for call in calls]
    assert ops.count("int4_gemm") == 14 and ops.count("paged_flash_attention") == 2 and "torch" not in ops
    stock = dense(ids).logits
    exact = dense.float()(ids).logits
    assert error(ours, exact) <= 1.5 * error(stock, exact)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == dense.config.tie_word_embeddings
    assert model.generation_config.eos_token_id == 7 and not model.training


@pytest.mark.parametrize("kind", ["awq", "compressed_block", "mxfp4"])
def test_no_dense_copy_is_made(tmp_path, kind):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point() and result.itemsize > 1 and not result.is_meta:
                sizes.append(result.numel())
            return result

    write_checkpoint(tmp_path, kind)
    sizes = []
    with Watch():
        model = load_quantized(tmp_path, torch.bfloat16)
    assert max(sizes) == model.lm_head.weight.numel() < 128 * 128 and model.dtype == torch.bfloat16


def test_an_old_gptq_folder(tmp_path):
    dense = write_checkpoint(tmp_path, "gptq_act_order")
    edit_config(tmp_path, quantization_config=None)
    edit_tensors(tmp_path, {f"{LAYER}.bias": torch.zeros(160), "model.rotary_emb.inv_freq": torch.ones(32)})
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "desc_act": true}', encoding="utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_same_weights(load_quantized(tmp_path), dense)


def test_a_zero_point_of_0_borrows_in_gptqmodels_files(tmp_path):
    dense = write_checkpoint(tmp_path, "gptq_v2")
    stored = load_file(tmp_path / "model.safetensors")
    edit_tensors(tmp_path, {name: t - 0x11111111 for name, t in stored.items() if name.endswith("qzeros")})
    edit_config(tmp_path, quantization_config=GPTQ | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}})
    assert_same_weights(load_quantized(tmp_path), dense)


def test_a_layer_is_quantized_if_its_packed_tensors_are_there(tmp_path):
    dense = write_checkpoint(tmp_path, "awq", tie_word_embeddings=True)
    head = Quantized.random(96, 128, 32, torch.float16)
    changes = {f"{LAYER}.{part}": None for part in ("qweight", "qzeros", "scales")}
    changes[f"{LAYER}.weight"] = dense.get_submodule(LAYER).weight
    edit_tensors(tmp_path, changes | {f"lm_head.{part}": t for part, t in packed("awq", head).items()})
    model = load_quantized(tmp_path)
    assert_exact(model.get_submodule(LAYER).weight, dense.get_submodule(LAYER).weight)
    assert_exact(model.lm_head.weight.dequantize(), head.dense())
    assert_exact(model.model.embed_tokens.weight, dense.model.embed_tokens.weight)


def test_settings_that_are_harmless(tmp_path):
    dense = write_checkpoint(tmp_path, "gptq")
    theirs = transformers.GPTQConfig(bits=4, group_size=32, dataset="c4", sym=False).to_dict()
    edit_config(tmp_path, quantization_config=theirs | {"rotation": None, "dynamic": {"-:.*mtp.*": {}}})
    assert_same_weights(load_quantized(tmp_path), dense)


def test_fp16_is_not_chosen_for_a_model_that_outgrows_it(one_backend, tmp_path):
    write_checkpoint(tmp_path, "gptq", "Gemma3Text")
    edit_config(tmp_path, dtype="float32")
    assert load_quantized(tmp_path).dtype == torch.float16
    edit_tensors(tmp_path, {"model.layers.0.post_feedforward_layernorm.weight": torch.full((128,), 5e4)})
    model = load_quantized(tmp_path, device=one_backend.device)
    assert model(torch.randint(96, (1, 5), device=model.device)).logits.isfinite().all()


def test_packed_words_survive_a_layer_that_transformers_keeps_in_fp32(tmp_path, monkeypatch):
    dense = write_checkpoint(tmp_path, "gptq")
    monkeypatch.setattr(type(dense), "_keep_in_fp32_modules_strict", ["mlp.up_proj", "model.norm"], raising=False)
    model = load_quantized(tmp_path)
    assert_exact(model.get_submodule(LAYER).weight.dequantize(), dense.get_submodule(LAYER).weight)
    assert model.model.norm.weight.dtype == torch.float32


@pytest.mark.parametrize("family", ["Gemma3", "Qwen3_5"])
def test_a_multimodal_checkpoint_with_renamed_tensors(one_backend, tmp_path, family):
    dense = multimodal(family)
    text = [layer.weight for layer in dense.get_decoder().modules() if type(layer) is torch.nn.Linear]
    weights = [(weight, Quantized.random(*weight.shape, 32, torch.float16)) for weight in text if len(weight) % 8 == 0]
    for weight, q in weights:
        q.scales /= 32
        weight.copy_(q.dense())
    dense.save_pretrained(tmp_path)  # Under the names that published checkpoints have.
    changes = {}
    for name, stored in load_file(tmp_path / "model.safetensors").items():
        for q in (q for weight, q in weights if torch.equal(stored, weight)):
            changes |= {name: None} | {name.removesuffix("weight") + part: t for part, t in packed("awq", q).items()}
    edit_tensors(tmp_path, changes)
    edit_config(tmp_path, quantization_config=SETTINGS["awq"])
    model = load_quantized(tmp_path, device=one_backend.device)
    assert sum(isinstance(module, Int4Weight) for module in model.modules()) == len(weights)
    ids = torch.randint(3, 90, (1, 9))
    stock = dense(ids).logits
    exact = dense.float()(ids).logits
    assert error(model(ids.to(model.device)).logits.cpu(), exact) <= 1.5 * error(stock, exact)


def test_a_hub_name(tmp_path):
    """The hub's client reads its cache, so this needs no network."""
    repository = tmp_path / "models--someone--tiny-awq"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    write_checkpoint(snapshot, "awq", shards=2)
    code = "import vllm_rocm; print(vllm_rocm.load_quantized('someone/tiny-awq').model.layers[0].mlp.up_proj.weight)"
    done = run_python(code, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert done.stdout.startswith("Int4Weight(shape=(160, 128)"), done.stderr


def test_without_the_accelerate_library_and_without_touching_other_loaders(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    code = """
import sys
sys.modules["accelerate"] = None
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING as quantizers
before = dict(quantizers)
import vllm_rocm
print(vllm_rocm.load_quantized(sys.argv[1], device="cpu").device, before.items() <= quantizers.items())
"""
    done = run_python(code, tmp_path)
    assert done.stdout == "cpu True\n" and "Loading weights" in done.stderr, done.stderr


def test_the_model_does_not_depend_on_its_files(tmp_path):
    dense = write_checkpoint(tmp_path, "awq")
    model = load_quantized(tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert_same_weights(model, dense)


def test_each_file_is_opened_once_however_many_layers_it_holds(tmp_path, monkeypatch):
    import safetensors

    write_checkpoint(tmp_path, "awq", num_hidden_layers=12)
    opened = []
    safe_open = safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *args, **kw: opened.append(args) or safe_open(*args, **kw))
    assert len(load_quantized(tmp_path).model.layers) == 12 and len(opened) == 1


def test_the_writer_that_only_the_side_file_names(tmp_path):
    dense = write_checkpoint(tmp_path, "gptq_v2")
    stored = load_file(tmp_path / "model.safetensors")
    edit_tensors(tmp_path, {name: words - 0x11111111 for name, words in stored.items() if name.endswith("qzeros")})
    edit_config(tmp_path, quantization_config=GPTQ | {"meta": {"quantizer": ["optimum:1.24"]}})
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ | {"meta": {"quantizer": "gptqmodel:2.2.0"}}))
    assert_same_weights(load_quantized(tmp_path), dense)
