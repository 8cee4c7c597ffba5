"""`vllm-rocm evaluate`."""

import math

import pytest
import tokenizers
import torch
import transformers

from tests.checkpoints import edit_tensors, write_tokenizer
from tests.cli.test_commands import run
from tests.cli.test_gguf import written
from tests.models import tiny
from tests.transformers.gguf.cases import source_model
from vllm_rocm import load_quantized, load_tokenizer
from vllm_rocm._cli import scoring
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

IDS = torch.arange(70) * 7 % 90 + 3


@pytest.fixture
def dense(tmp_path):
    tiny("Llama", tie_word_embeddings=True).save_pretrained(tmp_path / "dense")
    write_tokenizer(tmp_path / "dense")
    return tmp_path / "dense"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{token}" for token in IDS.tolist()))
    return tmp_path / "text"


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """A card's 16 bits would need looser bounds."""
    if "card" not in request.node.name:
        monkeypatch.setattr(scoring, "best_device", lambda: "cpu")


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def test_the_figures_are_torchs(dense, text, tmp_path):
    run("quantize", dense, "--out", tmp_path / "out")
    scores = run("evaluate", tmp_path / "out", "--against", dense, "--text", text, "--window", 35, "--json")
    models = stock(dense), stock(dense)
    for name, weight in quantized_weights(load_quantized(tmp_path / "out")).items():
        Slot.named(models[1], name).install_dense(weight._packed().dequantize(torch.float32))
    theirs, ours = (model(IDS.view(2, 35), labels=IDS.view(2, 35)) for model in models)
    p, q = (torch.distributions.Categorical(logits=each.logits[:, :-1]) for each in (theirs, ours))
    expected = {
        "tokens": 68,
        "perplexity": math.exp(ours.loss),
        "dense_perplexity": math.exp(theirs.loss),
        "kl_divergence": float(torch.distributions.kl_divergence(p, q).mean()),
        "same_likeliest_token": float((p.mode == q.mode).float().mean()),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    rounded_here = run("evaluate", dense, "--int4", "--against", dense, "--text", text, "--window", 35, "--json")
    assert (
        rounded_here["kl_divergence"] == pytest.approx(scores["kl_divergence"], rel=1e-4)
        and scores["kl_divergence"] > 0
    )


def test_on_a_card_if_there_is_one(dense, text):
    flags = "evaluate", dense, "--int4", "--against", dense, "--text", text, "--json"
    assert run(*flags)["kl_divergence"] == pytest.approx(run(*flags, "--against-on-cpu")["kl_divergence"], rel=0.1)


def test_it_has_a_text_of_its_own_and_says_where_it_ran(dense):
    output = run("evaluate", dense, "--tokens", 40)
    assert "over 39 tokens, on the CPU" in output and "perplexity" in output and "KL" not in output
    assert "KL divergence from the dense model: 0.0000" in run("evaluate", dense, "--against", dense, "--tokens", 40)


def test_every_window_starts_as_the_tokenizer_starts_a_text(dense):
    tokenizer = transformers.AutoTokenizer.from_pretrained(dense, bos_token="w95")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("w95 $A", None, [("w95", 95)])
    tokenizer.save_pretrained(dense)
    windows = scoring.windows_of(str(dense), "w3 w4 w5 w6 w7 w8", 5, 3)
    assert [window.tolist() for window in windows] == [[95, 3, 4], [95, 5, 6], [95, 7]]


def test_a_gguf_file_reads_the_dense_models_tokens(tmp_path):
    """llama.cpp cuts a text at its digits first, and Granite's and SmolLM2's tokenizers in transformers don't."""
    file = written(tmp_path)
    source_model("llama3", vocab_size=264).save_pretrained(tmp_path / "dense")
    tokenizer = load_tokenizer(file)
    tokenizer.backend_tokenizer.model = tokenizers.models.BPE(tokenizer.get_vocab(), merges=[])
    tokenizer.save_pretrained(tmp_path / "dense")
    (tmp_path / "text").write_text(text := "he he he")
    theirs, own = (load_tokenizer(each)(text)["input_ids"] for each in (tmp_path / "dense", file))
    assert len(theirs) > len(own)
    flags = "--text", tmp_path / "text", "--json"
    scores = run("evaluate", file, "--against", tmp_path / "dense", *flags)
    assert scores["tokens"] == len(theirs) - 1 and scores["kl_divergence"] > 0
    assert scores["dense_perplexity"] == run("evaluate", tmp_path / "dense", *flags)["perplexity"]
    assert run("evaluate", file, *flags)["tokens"] == len(own) - 1


def test_a_text_that_is_refused(dense, tmp_path):
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    for name in ("binary", "absent\x1b", "dense"):
        output = run("evaluate", dense, "--text", tmp_path / name, code=2)
        assert "can't be read as UTF-8" in output and "\x1b" not in output
    (tmp_path / "short").write_text("w3")
    assert "too short" in run("evaluate", dense, "--text", tmp_path / "short", code=1)


def test_models_that_are_refused(dense, text, tmp_path):
    other = tmp_path / "other"
    assert f"can't evaluate {other}" in run("evaluate", dense, "--against", other, code=1)
    tiny("Llama", vocab_size=128, max_position_embeddings=80).save_pretrained(other)
    write_tokenizer(other)
    words = other / "tokenizer.json"
    words.write_text(words.read_text().replace('"w10"', '"ten"').replace('"w11"', '"w10"'))
    assert "different vocabularies" in run("evaluate", dense, "--against", other, "--text", text, code=1)
    write_tokenizer(other)
    assert "has 96 tokens, and the dense model's has 128" in run(
        "evaluate", dense, "--against", other, "--text", text, code=1
    )
    assert "only 80 positions" in run("evaluate", other, code=1)
    edit_tensors(other, {"lm_head.weight": torch.full((128, 128), 3e38)})
    assert "logits hold NaN or infinity" in run("evaluate", other, "--text", text, code=1)


@pytest.mark.slow
def test_the_default_recipe_keeps_smollm2_close_to_the_dense_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert 0 < run("evaluate", name, "--int4", "--against", name, "--json")["kl_divergence"] < 0.12
