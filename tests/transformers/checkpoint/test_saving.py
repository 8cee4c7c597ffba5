"""`save_pretrained` of a model with int4 layers."""

import json

import pytest
import torch
import transformers

from tests.checkpoints import assert_same_weights, write_checkpoint
from tests.models import multimodal, tiny
from tests.support import assert_exact
from vllm_rocm import Int4Weight, accelerate, load_quantized

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. only")
MODELS = {
    "untied": lambda: tiny("Qwen2"),
    "tied": lambda: tiny("Gemma3Text", torch.float16),
    "fp32": lambda: tiny("Llama", torch.float32),
    "odd rows": lambda: tiny("Llama", vocab_size=101),
    "experts": lambda: tiny("Mixtral", num_local_experts=2),
    "hybrid": lambda: tiny("Qwen3_5Text"),
    "multimodal": lambda: multimodal("Gemma3"),
}


def assert_same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_comes_back_bit_for_bit(one_backend, tmp_path, name):
    MODELS[name]().save_pretrained(tmp_path / "dense")
    auto = transformers.AutoModelForCausalLM
    model = accelerate(auto.from_pretrained(tmp_path / "dense").to(one_backend.device), int4=True)
    model.save_pretrained(tmp_path / "int4", max_shard_size="60KB")
    loaded = load_quantized(tmp_path / "int4", device=one_backend.device)
    assert_same_state(loaded, model)
    ids = torch.randint(3, 90, (1, 5), device=one_backend.device)
    with torch.no_grad():
        assert_exact(loaded(ids).logits, model(ids).logits)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("kind", ["gptq", "awq", "compressed_symmetric"])
def test_a_loaded_checkpoint_saves_over_itself(tmp_path, kind):
    write_checkpoint(tmp_path, kind)
    model = load_quantized(tmp_path)
    model.save_pretrained(tmp_path)
    assert_same_state(load_quantized(tmp_path), model)


@pytest.mark.parametrize("file", ["quantize_config.json", "quantization_config.json"])
def test_an_old_tools_settings_go_with_the_weights_that_they_describe(tmp_path, file):
    dense = write_checkpoint(tmp_path, "gptq")
    (tmp_path / file).write_text('{"bits": 4, "quant_method": "gptq"}')
    load_quantized(tmp_path).save_pretrained(tmp_path)
    assert not (tmp_path / file).exists()
    assert_same_weights(load_quantized(tmp_path), dense)


def test_the_settings_of_weights_that_stay_are_refused_before_writing(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "quant_method": "gptq"}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="quantize_config.json"):
        load_quantized(tmp_path).save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_compressed_tensors_reads_it(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = accelerate(tiny("Qwen2"), int4=128)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight = Int4Weight.from_float(torch.randn(256, 128).bfloat16(), 64, symmetric=True)
    attention.o_proj.weight = Int4Weight.from_float(torch.randn(128, 256).bfloat16(), -1)
    model.save_pretrained(tmp_path)
    assert_same_state(load_quantized(tmp_path), model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs(torch.ones(1, 1, dtype=torch.int64))  # It decompresses at its first call.
    weights = {name: module for name, module in model.named_modules() if isinstance(module, Int4Weight)}
    assert len(weights) == 15
    for name, weight in weights.items():
        assert_exact(theirs.get_parameter(name).detach(), weight.dequantize())


def test_act_order_is_refused_before_anything_is_written(tmp_path):
    write_checkpoint(tmp_path, "gptq_act_order")
    with pytest.raises(ValueError, match="it has act-order"):
        load_quantized(tmp_path).save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_dense_model_saves_as_it_did(tmp_path):
    model = tiny("Llama")
    model.save_pretrained(tmp_path / "before")
    accelerate(model).save_pretrained(tmp_path / "after")
    for path in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / path.name).read_bytes() == path.read_bytes()
    assert json.loads((tmp_path / "after/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
