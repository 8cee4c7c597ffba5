"""`load_quantized` builds the model that transformers builds, and refuses no ordinary checkpoint."""

import copy
import json
import pickle
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import (
    AWQ,
    FP8,
    GPTQ,
    LAYER,
    SETTINGS,
    assert_same_weights,
    compressed,
    edit_config,
    edit_tensors,
    int4_layer,
    packed,
    write_checkpoint,
)
from tests.decode.cases import dequantized
from tests.every_family import logits_of
from tests.int4_formats import Quantized
from tests.models import error, multimodal, tiny
from tests.support import assert_exact
from vllm_rocm import accelerate, load_quantized, trace
from vllm_rocm._transformers.layers.slots import quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. (only|the checkpoint quantizes)")


def logits_with_an_image(model, seed):
    pixels = torch.randn(4, 3 * 2 * 16 * 16, generator=torch.Generator().manual_seed(seed))
    model.config.image_token_id = 5
    ids = torch.tensor([[3, 5, 4, 6]])
    grid = torch.tensor([[1, 2, 2]])
    return model(ids, pixel_values=pixels.half(), image_grid_thw=grid, mm_token_type_ids=(ids == 5).int()).logits


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_no_part_of_the_model_is_dropped(tmp_path, family):
    source = accelerate(multimodal(family), int4=True)
    source.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors").keys()
    model = load_quantized(tmp_path)
    assert not torch.equal(logits_with_an_image(model, 1), logits_with_an_image(model, 2))
    assert_exact(logits_with_an_image(model, 1), logits_with_an_image(source, 1))
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == stored


def test_the_text_model_stands_in_only_if_no_tensor_of_the_tower_is_there(tmp_path):
    source = accelerate(multimodal("Qwen3_5"), int4=True)
    source.save_pretrained(tmp_path)
    first, *others = (name for name in load_file(tmp_path / "model.safetensors") if "visual" in name)
    edit_tensors(tmp_path, dict.fromkeys(others))
    with pytest.raises(ValueError, match="visual.* is missing"):
        load_quantized(tmp_path)
    edit_tensors(tmp_path, {first: None})
    assert_exact(logits_of(load_quantized(tmp_path)), logits_of(source))


def test_we_build_the_model_that_stock_builds(one_backend, tmp_path):
    layers = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 8}
    stock = write_checkpoint(tmp_path, "gptq", "Ministral", **layers)
    edit_config(tmp_path, model_type="mistral", architectures=["MistralForCausalLM"])
    assert type(transformers.AutoConfig.from_pretrained(tmp_path)) is type(stock.config)
    model = load_quantized(tmp_path, device=one_backend.device)
    ids = torch.randint(3, 90, (1, 20), device=one_backend.device)
    with trace() as calls:
        output = model.generate(ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert "fused_linear" in {call.op for call in calls}
    tokens = output.sequences[:, :-1].cpu()
    theirs = stock(tokens).logits[0, -3:]
    exact = stock.float()(tokens).logits[0, -3:]
    assert error(torch.cat(output.logits).cpu(), exact) <= 1.5 * error(theirs, exact)


def test_a_classifier_loads_as_a_classifier(tmp_path):
    source = accelerate(transformers.LlamaForSequenceClassification(tiny("Llama").config).eval(), int4=True)
    source.save_pretrained(tmp_path)
    assert_exact(logits_of(load_quantized(tmp_path)), logits_of(source))


@pytest.mark.parametrize("named", [None, "float32"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_float16_is_not_guessed_for_weights_of_a_wider_range(tmp_path, named, stored):
    write_checkpoint(tmp_path, "gptq")
    edit_config(tmp_path, dtype=named)
    tensors = load_file(tmp_path / "model.safetensors")
    wide = {name: tensor.to(stored) for name, tensor in tensors.items() if name.endswith(".weight")}
    wide["model.layers.0.post_attention_layernorm.weight"] *= 300
    edit_tensors(tmp_path, wide)
    assert not logits_of(load_quantized(tmp_path, torch.float16)).isfinite().all()
    assert logits_of(load_quantized(tmp_path)).isfinite().all()


def test_settings_are_not_lost(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    auto_map = {"AutoModelForCausalLM": "code.Model"}
    edit_config(tmp_path, do_sample=True, temperature=0.25, auto_map=auto_map, a_note="kept")
    load_quantized(tmp_path).save_pretrained(tmp_path / "saved")
    for model in map(load_quantized, (tmp_path, tmp_path / "saved")):
        assert (model.generation_config.do_sample, model.generation_config.temperature) == (True, 0.25)
        assert (model.config.auto_map, model.config.a_note) == (auto_map, "kept")


PROVENANCE = {
    "producer": {"name": "a tool", "version": "1.0"},
    "provider": "someone",
    "quantized_by": "someone",
    "transformers_version": "5.0.0",
    "calibration_dataset": "c4",
    "nsamples": 128,
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("fp8_block", FP8 | {"fmt": "float8_e4m3fn"}),
        ("fp8_block", FP8 | {"fmt": "torch.float8_e4m3fn", "scale_fmt": "float32", "quant_method": "FP8"}),
        ("awq", AWQ | {"version": "AWQLinearVersion.GEMM"}),
        ("gptq_v2", GPTQ | {"checkpoint_format": "GPTQ-v2", "pack_dtype": "torch.int32"}),
        ("compressed_symmetric", compressed() | {"quant_method": "compressed_tensors", "format": "pack_quantized"}),
        ("fp8_block", FP8 | PROVENANCE),
        ("fbgemm_channel", {"quant_method": "fbgemm_fp8"} | PROVENANCE),
        ("gptq", GPTQ | PROVENANCE),
        ("awq", AWQ | PROVENANCE),
        ("compressed_symmetric", compressed() | PROVENANCE),
    ],
)
def test_another_spelling_of_what_we_support(tmp_path, kind, settings):
    dense = write_checkpoint(tmp_path, kind)
    edit_config(tmp_path, quantization_config=settings)
    assert_same_weights(load_quantized(tmp_path), dense)


@pytest.mark.parametrize("setting", [{"format_version": 2}, {"producer": {"rotation": "hadamard"}}, {"sparsity": 0.5}])
def test_a_key_that_may_change_the_maths_is_refused_by_name(tmp_path, setting):
    write_checkpoint(tmp_path, "fp8_block")
    edit_config(tmp_path, quantization_config=FP8 | setting)
    with pytest.raises(ValueError, match=f"the setting {next(iter(setting))}.* is unsupported"):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "values"),
    [
        ("compressed_symmetric", compressed() | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "KV cache"),
        ("compressed_symmetric", compressed({"input_activations": {"num_bits": 8}}), "activations and KV cache"),
        ("gptq", GPTQ | {"act_bits": 8}, "activations and KV cache"),
        ("awq", AWQ, "KV cache"),
    ],
)
def test_calibration_that_we_do_not_use(tmp_path, kind, settings, values):
    dense = write_checkpoint(tmp_path, kind)
    edit_config(tmp_path, quantization_config=settings)
    edit_tensors(tmp_path, {f"model.layers.0.self_attn.{part}_scale": torch.ones(1) for part in "kv"})
    with pytest.warns(UserWarning, match=f"quantizes its {values} too"):
        assert_same_weights(load_quantized(tmp_path), dense)


@pytest.mark.filterwarnings("error:vllm_rocm")
@pytest.mark.parametrize("kind", ["gptq", "awq", "compressed_symmetric"])
def test_an_mtp_layer_after_the_last_is_skipped_and_then_saved(tmp_path, kind):
    dense = write_checkpoint(tmp_path, kind)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    parts, values = int4_layer(kind, 64, 128)
    mtp = {f"model.layers.2.mlp.up_proj.{part}": t.contiguous() for part, t in parts.items() if t is not None}
    norm = torch.randn(128)
    edit_tensors(tmp_path, mtp | {"model.layers.2.enorm.weight": norm})
    model = load_quantized(tmp_path)
    assert_same_weights(model, dense)
    for _ in range(2):
        model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert_exact(saved["model.layers.2.enorm.weight"], norm)
    packed = (saved.get(f"model.layers.2.mlp.up_proj.weight_{part}") for part in ("packed", "scale", "zero_point"))
    assert_exact(type(model.get_submodule(LAYER).weight).from_compressed_tensors(*packed).dequantize(), values.half())


def test_a_tensor_without_a_place_is_named_as_text(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    edit_tensors(tmp_path, {"\x1b[2J": torch.ones(1)})
    with pytest.warns(UserWarning, match=r"no place for 1 of its tensors, such as \\x1b\[2J"):
        load_quantized(tmp_path)


BETWEEN_LOAD_AND_SAVE = {
    "copy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "the source is deleted": lambda model, folder: (folder / "model.safetensors").unlink() or model,
    "another save": lambda model, folder: load_quantized(folder).save_pretrained(folder) or model,
}


@pytest.mark.filterwarnings("ignore:vllm_rocm")
@pytest.mark.parametrize("event", BETWEEN_LOAD_AND_SAVE)
def test_saving_over_the_source_never_loses_skipped_tensors(tmp_path, event):
    write_checkpoint(tmp_path, "gptq")
    skipped = {"mtp.norm.weight": torch.randn(8), "mtp.odd.qweight": torch.ones(2, 3, 4, dtype=torch.int32)}
    edit_tensors(tmp_path, skipped)
    BETWEEN_LOAD_AND_SAVE[event](load_quantized(tmp_path), tmp_path).save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(saved[name], tensor) for name, tensor in skipped.items())


@pytest.mark.parametrize(
    "key", ["quantized_with", "converted_from", "exporter", "_name_or_path", "git_hash", "n_samples", "createdAt"]
)
def test_more_spellings_of_provenance(tmp_path, key):
    dense = write_checkpoint(tmp_path, "awq")
    edit_config(tmp_path, quantization_config=AWQ | {key: "something"})
    assert_same_weights(load_quantized(tmp_path), dense)


@pytest.mark.parametrize("kind", ["awq", "gptq"])
@pytest.mark.parametrize(
    "entry", [{"meta": {"rotation": "hadamard"}}, {"meta": {"useHadamard": True}}, {"with_rotation": True}]
)
def test_a_step_that_hides_among_provenance_is_refused(tmp_path, kind, entry):
    write_checkpoint(tmp_path, kind)
    edit_config(tmp_path, quantization_config=SETTINGS[kind] | entry)
    with pytest.raises(ValueError, match="may change the result"):
        load_quantized(tmp_path)


@pytest.mark.parametrize("kind", ["gptq", "gptq_act_order", "awq", "compressed_act_order"])
def test_a_short_last_group(tmp_path, kind):
    write_checkpoint(tmp_path, kind, intermediate_size=160)
    groups = torch.arange(160) // 128
    groups = groups[torch.randperm(160)] if "act_order" in kind else groups
    layer = Quantized(torch.randint(16, (128, 160)), torch.randint(1, 16, (128, 2)), torch.rand(128, 2).half())
    layer.g_idx = groups.int()
    name = "model.layers.0.mlp.down_proj"
    edit_tensors(
        tmp_path, {f"{name}.{part}": t if t is None else t.contiguous() for part, t in packed(kind, layer).items()}
    )
    settings = (
        compressed(symmetric=False, actorder="group", group_size=128)
        if "compressed" in kind
        else SETTINGS[kind] | {"group_size": 128}
    )
    edit_config(tmp_path, quantization_config=settings)
    expected = (layer.q - layer.zeros[:, groups]) * layer.scales[:, groups].float()
    assert_exact(load_quantized(tmp_path).get_submodule(name).weight.dequantize(), expected.half())


@pytest.mark.filterwarnings("ignore:vllm_rocm")
def test_an_adapter_in_the_folder_is_applied(tmp_path):
    dense = write_checkpoint(tmp_path, "gptq").float()
    base = logits_of(dense)
    adapted = peft.get_peft_model(dense, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    expected = logits_of(adapted.eval())
    logits = logits_of(load_quantized(tmp_path, torch.float32))
    assert (logits - expected).norm() < 0.01 * (base - expected).norm()


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings", "ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "down_proj"]},
        {"trainable_token_indices": list(range(0, 96, 2))},
        {"target_modules": ["embed_tokens"]},
    ],
    ids=["table", "head", "layers", "tokens", "lora on the table"],
)
def test_an_adapter_replaces_a_quantized_layer(tmp_path, options, tied):
    stock = tiny("Llama", torch.float32, tie_word_embeddings=tied)
    rounded = accelerate(copy.deepcopy(stock), int4=True)
    rounded.save_pretrained(tmp_path)
    dense = dequantized(rounded, stock)
    dense.tie_weights()
    dense.save_pretrained(tmp_path / "dense")
    base = logits_of(dense)
    config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | options, init_lora_weights=False)
    adapted = peft.get_peft_model(dense, config)
    for name, parameter in adapted.named_parameters():
        if re.search("modules_to_save|trainable_tokens_delta|embed_tokens.base_layer", name):
            parameter.data.normal_(std=0.1)
    for folder in (tmp_path, tmp_path / "dense"):
        adapted.save_pretrained(folder)
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense"))
    model = load_quantized(tmp_path, torch.float32)
    assert (logits_of(model) - expected).norm() < 0.01 * (base - expected).norm()
    assert "model.layers.0.mlp.up_proj" in quantized_weights(model)


def test_we_choose_among_tensors_as_stock_does(tmp_path):
    tiny("Llama", torch.float16).save_pretrained(tmp_path / "dense")
    write_checkpoint(tmp_path, "gptq")
    edit_tensors(tmp_path, {f"{LAYER}.weight": torch.ones(160, 128)})
    for folder in (tmp_path, tmp_path / "dense"):
        edit_tensors(folder, {"norm.weight": torch.full((128,), 2.0), "model.norm.weight": torch.full((128,), 3.0)})
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        save_file({"lm_head.weight": torch.full((96, 128), 4.0)}, folder / "b.safetensors")
        places = {"norm.weight": "a.safetensors", "lm_head.weight": "b.safetensors"}
        (folder / "other.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        edit_config(folder, transformers_weights="other.safetensors.index.json")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    model = load_quantized(tmp_path)
    for name in ("model.norm.weight", "lm_head.weight"):
        assert_exact(model.get_parameter(name), stock.get_parameter(name).detach())


def test_the_settings_may_be_in_quantization_config_json_alone(tmp_path):
    dense = write_checkpoint(tmp_path, "awq")
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match="qweight is quantized, and config.json has no quantization_config") as refusal:
        load_quantized(tmp_path)
    assert "accelerate" not in str(refusal.value)
    (tmp_path / "quantization_config.json").write_text(json.dumps(SETTINGS["awq"]))
    assert_same_weights(load_quantized(tmp_path), dense)
