"""A GGUF file gives the model that was converted, with its weights packed."""

import copy
import io
import re
import warnings

import gguf
import numpy as np
import pytest
import torch
import transformers

import vllm_rocm
from tests.generation import assert_as_accurate, fused, prompt
from tests.transformers.gguf.cases import (
    CASES,
    LOADED_AS,
    assert_close_logits,
    assert_same_values,
    logits_of,
    mixed,
    qwens_mtp_name,
    source_model,
    unpacked,
    with_mtp,
)
from tests.transformers.gguf.converter import converted
from vllm_rocm import load_quantized
from vllm_rocm._transformers.checkpoint import skipped
from vllm_rocm._transformers.generate.families import FAMILIES
from vllm_rocm._transformers.gguf import reading
from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.layers.slots import dense_slots, quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. only")

_Q8_0 = gguf.GGMLQuantizationType.Q8_0


def test_every_family_has_a_case():
    """A file holds only the text model of a multimodal one, and test_gemma4.py has the assistants.

    Qwen2-VL is stored as Qwen2.5-VL is.
    """
    not_converted = {"ministral", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"}
    without = {name for name in FAMILIES if not {name, f"{name}_text", name.removesuffix("_text")} & CASES.keys()}
    assert without - not_converted == {"gemma4_assistant", "gemma4_unified_assistant", "qwen2_vl"}


@pytest.mark.parametrize("case", CASES)
def test_the_converter_moved_or_changed_values(path, case):
    source = source_model(case)
    model = load_quantized(converted(source).write(path), torch.float32)
    assert_close_logits(model, source)
    assert model.config.model_type == LOADED_AS.get(case, source.config.model_type)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == source.config.tie_word_embeddings


@pytest.mark.parametrize("case", CASES)
def test_every_matrix_stays_packed_without_loss(path, case):
    model = load_quantized(converted(source_model(case)).quantized("Q4_1").write(path))
    assert model.dtype == torch.bfloat16
    assert [name for name in dense_slots(model) if not name.endswith("kv_b_proj")] == []
    assert not [name for name, _ in model.named_parameters() if "embed_tokens" in name]
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings
    assert_same_values(model, path)


_MIXED = ["llama3", "granitemoe", "gemma2", "gpt_oss", "qwen3_next", "qwen3_5_text", "deepseek_v3", "gemma4_text small"]
_MORE_MIXED = [
    "gemma4_text",
    "ministral3",
    "minimax_m2",
    "muse_glimmer",
    "olmo3",
    "qwen3_vl",
    "qwen4_exp_text",
    "smollm3",
]


@pytest.mark.parametrize("case", [*_MIXED, *(pytest.param(case, marks=pytest.mark.slow) for case in _MORE_MIXED)])
def test_types_differ_within_a_layer(one_backend, path, case):
    # Every expert is chosen, so that rounding can't change the choice.
    counts = (
        {"num_experts_per_tok": 3}
        if case in ("granitemoe", "gpt_oss", "qwen3_next", "qwen4_exp_text", "minimax_m2")
        else {}
    )
    counts |= {"top_k_experts": 3} if case == "gemma4_text" else {}
    counts |= {"num_experts_per_tok": 8, "topk_group": 2} if case == "deepseek_v3" else {}
    types = (lambda name: "MXFP4" if "_exps" in name else mixed(name)) if case == "gpt_oss" else mixed
    converted(source_model(case, **counts)).quantized(types).write(path)
    model = load_quantized(path, device=one_backend.device)
    with vllm_rocm.trace() as calls:
        output = fused(model, prompt(one_backend.device), 3)
    assert not [call for call in calls if call.op == "torch"]
    assert_as_accurate(output, unpacked(path, torch.bfloat16, one_backend.device))


@pytest.mark.parametrize("size", [32, 128])
def test_two_converters_two_layouts(tmp_path, size):
    source = source_model("qwen3_5_text", linear_key_head_dim=size, linear_value_head_dim=size)
    for joins in (False, True):
        contents = converted(source, joins=joins)
        assert ("blk.0.attn_qkv_gate.weight" in contents.tensors) == ("blk.0.ssm_alpha.weight" not in contents.tensors)
        assert_close_logits(load_quantized(contents.write(tmp_path / "a.gguf"), torch.float32), source)
        path = contents.quantized("Q5_0").write(tmp_path / "b.gguf")
        assert_same_values(load_quantized(path), path)


def test_qwen3_next_whose_z_has_a_type_of_its_own(path):
    source = source_model("qwen3_next")
    converted(source).quantized(lambda name: "F16" if "attn_gate" in name else None).write(path)
    assert_close_logits(load_quantized(path, torch.float32), source, 1e-3)
    converted(source).quantized(lambda name: "Q4_0" if "attn_gate" in name else "Q8_0").write(path)
    model = load_quantized(path)
    assert not dense_slots(model)
    assert_same_values(model, path)


def _join(tensors, joined, parts, axis):
    for name in [name.replace(parts[-1], parts[0]) for name in tensors if f".{parts[-1]}." in name]:
        halves = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], joined)] = np.concatenate(halves, axis)


@pytest.mark.parametrize("case", ["llama", "glm", "qwen3_5_moe_text", "gemma4_text small"])
def test_q_k_and_v_or_gate_and_up_as_one_tensor(path, case):
    source = source_model(case)
    contents = converted(source)
    _join(contents.tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"], 0)
    _join(contents.tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1)
    assert_close_logits(load_quantized(contents.write(path), torch.float32), source)


@pytest.mark.parametrize(
    ("case", "module", "stem", "later"),
    [
        ("deepseek_v3", "self_attn.kv_b_proj", "attn_kv_b", ("attn_k_b", "attn_v_b")),
        ("qwen3_next", "linear_attn.in_proj_qkvz", "ssm_in", ("attn_qkv", "attn_gate")),
    ],
)
def test_older_files_keep_a_layer_whole(path, case, module, stem, later):
    source = source_model(case)
    contents = converted(source)
    for name in later:
        del contents.tensors[f"blk.0.{name}.weight"]
    contents.tensors[f"blk.0.{stem}.weight"] = source.model.layers[0].get_submodule(module).weight.numpy()
    assert_close_logits(load_quantized(contents.write(path), torch.float32), source)


@pytest.mark.parametrize(
    ("case", "kind"), [("llama3", "llama3"), ("llama with other factors", "longrope"), ("phi3", "longrope")]
)
def test_ropes_factors_hold_far_into_a_text(path, case, kind):
    source = source_model(case)
    model = load_quantized(converted(source).write(path), torch.float32)
    assert model.config.rope_parameters["rope_type"] == kind
    for position in (100, 2000):
        ours, theirs = (one.model.rotary_emb(torch.ones(1), torch.tensor([[position]])) for one in (model, source))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("given", "expected"), [(1.5, 1.5), (1 / (1 + 0.1 * np.log(8)), 1 + 0.1 * np.log(8))])
def test_yarns_factor_of_attention(path, given, expected):
    contents = converted(source_model("qwen2"))
    contents.keys["{}.rope.scaling.yarn_attn_factor"] = float(given)
    assert load_quantized(contents.write(path)).model.rotary_emb.attention_scaling == pytest.approx(expected)


def test_smollm3_names_its_layers_without_rope(path):
    source = source_model("smollm3", no_rope_layers=[0, 1, 0, 1])
    assert_close_logits(load_quantized(converted(source).write(path), torch.float32), source)
    contents = converted(source := source_model("smollm3"))
    del contents.keys["{}.attention.rope_pattern"]
    assert_close_logits(load_quantized(contents.write(path), torch.float32), source)


def test_olmo3s_layers_with_a_window_have_a_rope_of_their_own(path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
    layer_types = ["full_attention", "sliding_attention"] * 2
    source = source_model("olmo3", layer_types=layer_types, rope_scaling=rope | {"attention_factor": 1.5})
    assert_close_logits(load_quantized(converted(source).write(path), torch.float32), source)


def test_muse_glimmers_made_up_norms_hold_one_factor(path):
    contents = converted(source_model("muse_glimmer"))
    contents.tensors["blk.1.attn_k_norm.weight"][5] = 2
    with pytest.raises(ValueError, match=r"attn_k_norm\.weight hold more than one value"):
        load_quantized(contents.write(path))


def test_the_largest_gemma_scales_its_scores_by_the_hidden_size(path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "query_pre_attn_scalar": 8}
    source = source_model("gemma2", num_hidden_layers=46, initializer_range=0.2, **sizes)
    assert_close_logits(load_quantized(converted(source).write(path), torch.float32), source)


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_floats_are_ordinary_and_run_fused(one_backend, path, kind):
    dtype = torch.float16 if kind == "F16" else torch.bfloat16
    source = source_model("llama3").to(dtype).float()
    model = load_quantized(converted(source).quantized(kind).write(path), dtype, one_backend.device)
    assert not quantized_weights(model)
    torch.testing.assert_close(model.state_dict(), source.to(dtype).state_dict(), rtol=0, atol=0, check_device=False)
    fused(model, prompt(one_backend.device), 2)


@pytest.mark.parametrize(
    "case", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_exp_text", "glm4_moe", "deepseek_v3"]
)
def test_the_mtp_layer_is_kept_under_its_checkpoints_names(path, case):
    source, extras = with_mtp(case)
    state = {key: tensor for key, tensor in source.state_dict().items() if key.startswith("model.layers.2.")} | extras
    state = {qwens_mtp_name(key) if "qwen" in case else key: tensor for key, tensor in state.items()}
    contents = converted(source, extras)
    model = load_quantized(contents.write(path), torch.float32)
    assert len(model.model.layers) == 2
    torch.testing.assert_close(skipped.kept_by(model).tensors, state)
    weights, tensors = skipped.kept_by(load_quantized(contents.quantized("Q8_0").write(path)))
    assert len(weights) >= 8 and len(weights) + len(tensors) == len(state)
    for name, weight in weights.items():
        exact = state.get(name, state.get(f"{name}.weight")).flatten(0, -2)
        assert (weight.dequantize() - exact).norm() < 0.01 * exact.norm()


def test_a_file_that_was_stripped_of_its_mtp_layer(path):
    contents = converted(*with_mtp("glm4_moe"))
    contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith("blk.2.")}
    assert skipped.kept_by(load_quantized(contents.write(path))) == ({}, {})


@pytest.mark.parametrize("case", ["llama", "gpt_oss", "qwen3_5_text"])
def test_a_tensor_is_read_in_slabs(path, monkeypatch, case):
    source = source_model(case)
    contents = converted(source, joins="qwen" in case)
    monkeypatch.setattr(reading, "_SLAB_VALUES", 256 * 37)
    sizes = []
    read_into = reading._read_into
    monkeypatch.setattr(reading, "_read_into", lambda *given: sizes.append(len(given[1])) or read_into(*given))
    assert_close_logits(load_quantized(contents.write(path), torch.float32), source)
    assert max(sizes) <= 4 * 256 * 37 and sum(sizes) == sum(tensor.nbytes for tensor in contents.tensors.values())


def test_the_progress_bar_counts_the_files_bytes(path, contents, capsys):
    transformers.utils.logging.enable_progress_bar()
    load_quantized(contents.write(path))
    size = f"{sum(tensor.nbytes for tensor in GgufFile(path).tensors().values()) / 1e3:.0f}k"
    assert re.search(f"Loading weights: 100%.* {size}/{size}", capsys.readouterr().err)


def test_one_notice_says_how_much_the_small_types_are_widened(path):
    types = {"ffn_up": "IQ2_XXS", "ffn_down": "IQ3_S", "attn_q": "IQ1_M"}
    converted(source_model("llama")).quantized(lambda name: types.get(name.split(".")[-2], "Q4_K")).write(path)
    with pytest.warns(UserWarning) as caught:
        model = load_quantized(path)
    widened = [
        weight for name, weight in quantized_weights(model).items() if name.endswith(("up_proj", "down_proj", "q_proj"))
    ]
    growth = sum(buffer.nbytes for weight in widened for buffer in weight.buffers()) / (2 * 256 * (66 + 110 + 56))
    (message,) = (str(warning.message) for warning in caught)
    assert f"6 tensors of IQ1_M, IQ2_XXS, IQ3_S are widened without loss, to {growth:.2f} times" in message
    assert_same_values(model, path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load_quantized(converted(source_model("llama")).quantized("Q4_K").write(path))


@pytest.mark.parametrize(("case", "up"), [("mixtral", "F16"), ("gpt_oss", "Q4_0")])
def test_experts_whose_gate_and_up_fit_no_packed_weight(path, case, up):
    converted(source_model(case)).quantized(lambda name: up if "ffn_up" in name else "Q8_0").write(path)
    with pytest.warns(UserWarning, match="2 weights, such as model.layers.0.mlp.experts.gate_up_proj, are made dense"):
        model = load_quantized(path, torch.float32)
    assert_close_logits(model, unpacked(path))


def test_a_quantized_router_is_made_dense(path):
    contents = converted(source_model("mixtral"))
    router = contents.tensors["blk.0.ffn_gate_inp.weight"]
    contents.tensors["blk.0.ffn_gate_inp.weight"] = gguf.quantize(router, _Q8_0), _Q8_0
    weight = load_quantized(contents.write(path), torch.float32).model.layers[0].mlp.gate.weight
    torch.testing.assert_close(weight, torch.from_numpy(router), rtol=0, atol=0.01)


@pytest.fixture
def packed_model(path):
    return load_quantized(converted(source_model("gemma2")).quantized("Q8_0").write(path))


def test_saving_is_refused_before_it_writes(packed_model, tmp_path):
    for model in (packed_model, copy.deepcopy(packed_model), vllm_rocm.accelerate(packed_model)):
        with pytest.raises(ValueError, match="can't save a model from a GGUF file"):
            model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="can't save embed_tokens"):
        packed_model.model.save_pretrained(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]


def test_a_pickle_gives_the_same_model(packed_model):
    torch.save(packed_model, stream := io.BytesIO())
    stream.seek(0)
    assert torch.equal(logits_of(torch.load(stream, weights_only=False)), logits_of(packed_model))


def test_images_are_refused(packed_model):
    for call in (packed_model, packed_model.generate):
        with pytest.raises(ValueError, match="pixel_values was given, and images are unsupported"):
            call(prompt("cpu"), pixel_values=torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize("device_map", ["auto", "cpu", {"": "cpu"}, {"model": "cpu", "lm_head": "cpu"}], ids=str)
def test_a_device_map(packed_model, path, device_map):
    model = load_quantized(path, device_map=device_map)
    assert torch.equal(logits_of(model), logits_of(packed_model.to(model.device)))


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        ({"model": "cpu", "lm_head": "disk"}, "on the disk, and packed weights can't be offloaded"),
        ({"model.layers": "cpu"}, "gives model.embed_tokens.weight no device"),
        ("fastest", "names 'fastest', which is no device"),
    ],
)
def test_a_device_map_that_is_refused(packed_model, path, device_map, message):
    with pytest.raises(ValueError, match=message):
        load_quantized(path, device_map=device_map)
