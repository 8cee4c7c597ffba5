"""The MTP layer, held to transformers' own."""

import copy
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

import vllm_rocm
from tests.checkpoints import FLOAT_SETTINGS, edit_config, edit_tensors, float_layer
from tests.decode.cases import dequantized
from tests.decode.drafts.support import CONSTANT, assert_same_output, generate
from tests.generation import prompt
from tests.transformers.gguf.cases import qwens_mtp_name, with_mtp
from tests.transformers.gguf.converter import converted
from vllm_rocm._decode.drafts import draft_model, mtp
from vllm_rocm._transformers.settings import KEPT_MTP

F16 = torch.float16
FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "deepseek_v3"]
THREE = CONSTANT | {"num_assistant_tokens": 3}
pytestmark = pytest.mark.filterwarnings("error:vllm_rocm. the MTP")


def source_of(case):
    """Every expert is chosen, so that rounding can't change the choice."""
    source, extras = with_mtp(case)
    for module in source.modules():
        if hasattr(module, "top_k"):
            module.top_k = source.config.num_experts_per_tok = module.num_experts
        if hasattr(module, "topk_group"):
            module.topk_group = source.config.topk_group = source.config.n_group
    return source, extras


def write_folder(folder, model, extras):
    """The model's last layer becomes the MTP layer."""
    model.save_pretrained(folder)
    is_qwen = "qwen" in model.config.model_type
    tensors = load_file(folder / "model.safetensors") | extras
    save_file(
        {qwens_mtp_name(key) if is_qwen else key: each for key, each in tensors.items()}, folder / "model.safetensors"
    )
    types = {"layer_types": model.config.layer_types[:2], "mtp_layer_types": ["full_attention"]} if is_qwen else {}
    edit_config(folder, num_hidden_layers=2, num_mtp_layers=1, num_nextn_predict_layers=1, **types)
    return folder


def their_layer(folder):
    """transformers' model and MTP layer, in fp32."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stock._keys_to_ignore_on_load_unexpected = [
        r"^mtp.*" if "qwen" in stock.config.model_type else r"model\.layers\.2.*"
    ]
    return stock, MtpModel.from_pretrained(stock)


@torch.no_grad()
def assert_their_logits(drafted, stock, layer, padding=(0,)):
    """As in vLLM, a later draft takes the layer's own result as its hidden state."""
    assert {count for _, count, _ in drafted} == {0, 1, 2}
    for texts, count, logits in drafted:
        for text, got, first in zip(texts, logits, padding, strict=True):
            ids = text[None, first:]
            hidden = stock.model(ids[:, : ids.shape[1] - count - 1]).last_hidden_state
            for _ in range(count + 1):
                positions = torch.arange(1, hidden.shape[1] + 1)[None]
                result = layer.forward_layer(0, hidden, positions, None, input_ids=ids[:, positions[0]])
                hidden = torch.cat([hidden, result[:, -1:]], 1)
            wanted = stock.lm_head(result[0, -1])
            assert (got - wanted).norm() <= 0.02 * wanted.norm()


@pytest.mark.parametrize("form", ["dense", "int4", "gguf"])
@pytest.mark.parametrize("case", FAMILIES)
def test_its_logits_are_those_of_transformers_layer(one_backend, tmp_path, drafted, case, form):
    source, extras = source_of(case)
    options = THREE
    if form == "int4":
        rounded = vllm_rocm.accelerate(copy.deepcopy(source).half(), int4=32)
        model = vllm_rocm.load_quantized(write_folder(tmp_path / "int4", rounded, extras), F16, one_backend.device)
        dequantized(rounded, source)
    folder = write_folder(tmp_path / "dense", source, extras)
    if form == "dense":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=F16)
        vllm_rocm.accelerate(model.to(one_backend.device))
        options = THREE | {"use_mtp": True}
    if form == "gguf":
        file = converted(source, extras).quantized("F16").write(tmp_path / "model.gguf")
        model = vllm_rocm.load_quantized(file, F16, one_backend.device)
    run = generate(model, prompt(one_backend.device), 4, **options)
    assert not run.reasons("torch")
    assert_their_logits(drafted, *their_layer(folder))


@pytest.fixture
def hybrid(one_backend, tmp_path):
    """A model in int4 whose MTP layer was loaded, and the references for it."""
    source, extras = source_of("qwen3_5_text")
    rounded = vllm_rocm.accelerate(copy.deepcopy(source).half(), int4=32)
    model = vllm_rocm.load_quantized(write_folder(tmp_path / "int4", rounded, extras), F16, one_backend.device)
    return model, *their_layer(write_folder(tmp_path / "dense", dequantized(rounded, source), extras))


def test_a_padded_batch_in_chunks(hybrid, drafted, monkeypatch):
    monkeypatch.setattr(mtp, "_MOST_WAITING", 5)
    model, *references = hybrid
    ids = prompt(model.device, 2, 14)
    mask = (torch.arange(14) >= torch.tensor([[0], [9]])).to(ids)
    generate(model, ids, 3, attention_mask=mask, prefill_chunk_size=4, **THREE)
    assert_their_logits(drafted, *references, padding=(0, 9))


@pytest.mark.parametrize("between", [lambda cache: cache, copy.deepcopy], ids=["kept", "copied"])
def test_a_later_turn_keeps_the_layers_cache(hybrid, drafted, between):
    model, *references = hybrid
    first = generate(model, prompt(model.device), 4, **THREE).output
    ids = torch.cat([first.sequences, prompt(model.device, 1, 3)], 1)
    drafted.clear()
    generate(model, ids, 3, cache=between(first.cache), **THREE)
    assert_their_logits(drafted, *references)


@pytest.mark.parametrize("between", ["pickled", "cropped", "cropped to nothing", "a turn without it"])
def test_a_cache_that_has_changed_costs_only_acceptance(one_backend, tmp_path, between):
    model = vllm_rocm.load_quantized(
        converted(*source_of("glm4_moe")).quantized("Q8_0").write(tmp_path / "model.gguf"), F16, one_backend.device
    )
    first = generate(model, prompt(model.device), 4, **THREE).output
    cache, ids = first.cache, first.sequences
    if between == "pickled":
        cache = pickle.loads(pickle.dumps(cache))
    elif between == "a turn without it":
        ids = generate(model, ids, 2, cache=cache, use_mtp=False).output.sequences
    else:
        cache.crop(-5 if between == "cropped" else -10)
    plain = generate(model, ids, 4, use_mtp=False).output
    run = generate(model, ids, 4, cache=cache, **THREE)
    assert run.accepted
    assert_same_output(run.output, plain)


def test_a_turn_in_inference_mode_and_one_outside_it(hybrid):
    model = hybrid[0]
    with torch.inference_mode():
        first = generate(model, prompt(model.device), 3, do_sample=True, **THREE).output
    assert generate(model, first.sequences, 3, cache=first.cache, **THREE).accepted


def test_a_batch_that_cannot_draft_leaves_the_layer_on_the_host(hybrid):
    model = hybrid[0]
    run = generate(model, prompt(model.device, 17, 1), 1)
    assert "17 sequences" in run.reasons("drafts_off")[0] and KEPT_MTP not in vars(model)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("waiting", [3, 2048], ids=["in the prompt", "in a draft"])
def test_a_layer_without_room_gives_way(hybrid, monkeypatch, waiting):
    monkeypatch.setattr(mtp, "_MOST_WAITING", waiting)
    monkeypatch.setattr(draft_model.DraftModel, "fill", out_of_memory)
    model = hybrid[0]
    ids = prompt(model.device)
    run = generate(model, ids, 3)
    assert run.reasons("drafts_off") == ["memory ran out"] and KEPT_MTP not in vars(model)
    assert_same_output(run.output, generate(model, ids, 3, use_mtp=False).output)


def test_a_call_that_runs_out_of_memory_gives_the_layers_back(hybrid, monkeypatch):
    model = hybrid[0]
    monkeypatch.setattr("vllm_rocm._decode.cache.paged.PagedCache.resize", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError, match="use_mtp=False"):
        generate(model, prompt(model.device), 3)
    assert KEPT_MTP not in vars(model)


def test_a_prompt_of_embeddings(hybrid):
    model = hybrid[0]
    embeddings = model.model.embed_tokens(prompt(model.device))
    run = generate(model, None, 5, inputs_embeds=embeddings, **THREE)
    assert run.accepted
    assert_same_output(run.output, generate(model, None, 5, inputs_embeds=embeddings, use_mtp=False).output)


def test_a_loaded_layer_is_the_default_and_no_part_of_the_model(hybrid, tmp_path):
    model = hybrid[0]
    keys = list(model.state_dict())
    ids = prompt(model.device)
    assert not generate(model, ids, 3, use_mtp=False).accepted and KEPT_MTP not in vars(model)
    assert generate(model, ids, 3).accepted
    assert list(model.state_dict()) == keys
    model.save_pretrained(tmp_path / "saved")
    for other in (pickle.loads(pickle.dumps(model)), vllm_rocm.load_quantized(tmp_path / "saved", F16, model.device)):
        assert KEPT_MTP not in vars(other) and generate(other, ids, 3).accepted
    assert KEPT_MTP not in vars(model.to(torch.bfloat16)) and generate(model, ids, 3).accepted


def test_a_layer_that_is_never_right_is_given_up_and_tried_again_later(hybrid):
    model = hybrid[0]
    run = generate(model, prompt(model.device), 56)
    assert 2 <= len(run.accepted) <= 7
    ops = [call.op for call in run.calls if call.op in ("drafts_checked", "delta_rule_step")]
    assert ["delta_rule_step"] * 32 in (ops[at : at + 32] for at in range(len(ops) - ops[::-1].index("drafts_checked")))


def test_the_drafts_head_grows_with_the_tokens_that_it_missed(hybrid, drafted, monkeypatch):
    monkeypatch.setattr(draft_model, "_LEAST_VOCABULARY", 16)
    monkeypatch.setattr(draft_model, "_VOCABULARY_MULTIPLE", 16)
    model = hybrid[0]
    ids = prompt(model.device)
    options = {"suppress_tokens": list(range(64))}
    run = generate(model, ids, 12, **options, **CONSTANT, num_assistant_tokens=1)
    assert list(dict.fromkeys(logits.shape[1] for *_, logits in drafted)) == [32, 64, 96]
    assert_same_output(run.output, generate(model, ids, 12, use_mtp=False, **options).output)


def test_fp8_experts_are_stacked(one_backend, tmp_path, drafted):
    source, extras = source_of("deepseek_v3")
    dense = write_folder(tmp_path / "dense", source, extras)
    folder = write_folder(tmp_path / "fp8", source, extras)
    kind = next(kind for kind in FLOAT_SETTINGS if "block" in kind)
    for key, tensor in load_file(folder / "model.safetensors").items():
        if key.startswith("model.layers.2.mlp.experts.") or key == "model.layers.0.self_attn.o_proj.weight":
            parts, values = float_layer(kind, *tensor.shape)
            edit_tensors(folder, {key.removesuffix("weight") + part: each for part, each in parts.items()})
            edit_tensors(dense, {key: values})
    edit_config(folder, quantization_config=FLOAT_SETTINGS[kind])
    generate(vllm_rocm.load_quantized(folder, F16, one_backend.device), prompt(one_backend.device), 3, **THREE)
    assert_their_logits(drafted, *their_layer(dense))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mtp.layers.0.input_layernorm.weight": None}, "no tensor mtp.layers.0.input_layernorm.weight"),
        ({"mtp.fc.weight": torch.zeros(3, 5)}, r"mtp.fc.weight has shape \[3, 5\]"),
        ({"mtp.fc.weight": torch.zeros(256, 512, dtype=torch.int8)}, "mtp.fc.weight is quantized"),
    ],
)
def test_a_damaged_layer_is_an_error_only_if_it_was_asked_for(hybrid, tmp_path, changes, message):
    edit_tensors(tmp_path / "int4", changes)
    model = vllm_rocm.load_quantized(tmp_path / "int4", F16, hybrid[0].device)
    ids = prompt(model.device)
    with pytest.raises(ValueError, match=message):
        model.generate(ids, max_new_tokens=2, use_mtp=True)
    with pytest.warns(UserWarning, match=message):
        assert generate(model, ids, 2).reasons("drafts_off")
