"""What the checkpoints of Gemma 4, Qwen3-VL and Muse Glimmer need, with the options that every_family.py leaves off."""

import pytest
import torch

from tests.checkpoints import edit_tensors
from tests.cli.test_commands import run
from tests.every_family import logits_of
from tests.transformers.checkpoint.qwen4_models import stored_in
from tests.transformers.checkpoint.test_every_family import ROUNDINGS
from tests.transformers.gguf.cases import assert_same_drafts, assistant_model, source_model
from vllm_rocm import Fp8Weight, accelerate, load_quantized, trace
from vllm_rocm._transformers.checkpoint import loading
from vllm_rocm._transformers.checkpoint.folders import Folder
from vllm_rocm._transformers.layers.slots import Slot, int4_groups, quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. (only|generate|attention)")

_CASES = (
    "gemma4_text,gemma4_text small,gemma4_unified,glm4_moe_lite,minimax_m2,ministral3,mistral3,muse_glimmer,olmo3,"
    "qwen2_5_vl,qwen3_vl,qwen3_vl_moe,qwen4_exp_text,smollm3"
)


@pytest.mark.slow
@pytest.mark.parametrize("rounding", [*ROUNDINGS, True, 128])
@pytest.mark.parametrize("case", _CASES.split(","))
def test_each_format_comes_back_as_it_was_saved(tmp_path, case, rounding):
    model = source_model(case)
    for name in int4_groups(model) if rounding in ROUNDINGS else ():
        slot = Slot.named(model, name)
        slot.install(ROUNDINGS[rounding](slot.matrix()))
    accelerate(model, int4=rounding not in ROUNDINGS and rounding).save_pretrained(tmp_path)
    loaded = load_quantized(tmp_path)
    assert quantized_weights(loaded).keys() == quantized_weights(model).keys()
    assert torch.equal(logits_of(loaded), logits_of(model))


def test_a_small_gemma_4s_tables_are_both_packed(tmp_path):
    model = source_model("gemma4_text small")
    model.save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", "--out", tmp_path / "int4", "--group-size", 128)
    loaded = load_quantized(tmp_path / "int4")
    assert torch.equal(logits_of(loaded), logits_of(accelerate(model, int4=128)))
    rows = loaded.model.embed_tokens_per_layer(torch.arange(96))
    loaded.resize_token_embeddings(112)
    table = loaded.model.embed_tokens_per_layer
    assert isinstance(table.weight, Fp8Weight) and table.weight.shape == (112, 256)
    assert torch.equal(table(torch.arange(96)), rows)


def test_an_assistant_comes_back_as_it_was_saved(tmp_path):
    assistant = assistant_model(clusters=8)
    assistant.masked_embedding.token_ordering.copy_(torch.randperm(96))
    accelerate(assistant, int4=True).save_pretrained(tmp_path)
    loaded = load_quantized(tmp_path)
    assert "pre_projection" in quantized_weights(loaded) and "masked_embedding.centroids" not in quantized_weights(
        loaded
    )
    assert_same_drafts(loaded, assistant)


@pytest.mark.parametrize("rounding", ["int4", "fp8"])
def test_reading_a_row_does_not_dequantize_the_table(rounding):
    weight = ROUNDINGS[rounding](torch.randn(40, 64))
    values = weight.dequantize()
    with trace() as calls:
        rows = weight[0, :], weight[17], weight[39, 3:9]
    assert not [call for call in calls if call.op == "torch"]
    torch.testing.assert_close(rows, (values[0], values[17], values[39, 3:9]), rtol=0, atol=0)


def test_muse_glimmers_normed_table_is_packed():
    model = source_model("muse_glimmer")
    exact = model.get_input_embeddings()(torch.arange(1, 96))
    embedding = accelerate(model, int4=True).get_input_embeddings()
    assert isinstance(embedding.weight, Fp8Weight)
    assert (embedding(torch.arange(1, 96)) - exact).norm() < 0.04 * exact.norm()


@pytest.mark.parametrize("is_transposed", [True, False])
def test_qwen3_vls_stacks_are_rounded_as_they_are_read(tmp_path, monkeypatch, is_transposed):
    source = source_model("qwen3_vl_moe", moe_intermediate_size=64)
    source.save_pretrained(tmp_path)
    stacks = {name: each for name, each in stored_in(tmp_path).items() if ".experts." in name}
    edit_tensors(tmp_path, {name: each.mT.contiguous() for name, each in stacks.items() if is_transposed})
    left_dense = []
    monkeypatch.setattr(loading, "round_model", lambda _, formats, __: left_dense.extend(formats.layers) or [])
    options = loading.Rounding(loading.Options(group_size=64))
    model = loading.load(Folder(tmp_path), None, torch.device("cpu"), rounding=options)
    assert not left_dense
    assert torch.equal(logits_of(accelerate(model)), logits_of(accelerate(source, int4=64)))
