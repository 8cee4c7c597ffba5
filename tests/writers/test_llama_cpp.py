"""Tiny random models of every family, as llama.cpp's own tools convert, quantize and run them."""

import json
import shutil
import string

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from benchmarks import whole_models
from benchmarks.random_gguf import RECIPES, write_random_gguf
from tests.checkpoints import edit_tensors
from tests.transformers.gguf.cases import (
    CASES,
    assert_close_logits,
    assert_same_drafts,
    assert_same_values,
    assistant_model,
    logits_of,
    qwens_mtp_name,
    source_model,
    unpacked,
    with_mtp,
)
from tests.transformers.gguf.converter import converted, tokenizer_keys
from tests.transformers.gguf.test_random_files import small_config
from tests.writers.llama_cpp import SMOLLM2, TEXT
from vllm_rocm import load_quantized, load_tokenizer
from vllm_rocm._transformers.checkpoint import skipped
from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.layers.slots import dense_slots
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:vllm_rocm")]

_NEWER_THAN_THE_TOOLS = ("muse_glimmer", "qwen4_exp_text")
_SENTENCE = "The licenses for most software are designed to take away your freedom to share 2,048 works."
_TRAINING = """
import sys, sentencepiece
sentencepiece.SentencePieceTrainer.train(
    input=sys.argv[1], model_prefix=sys.argv[2], vocab_size=640, model_type="bpe", byte_fallback=True,
    normalization_rule_name="identity", user_defined_symbols=["<start_of_turn>"], control_symbols=["<end_of_turn>"],
)
"""


@pytest.fixture(scope="module")
def tokenizer_for(llama_cpp, tmp_path_factory):
    """A folder with a tokenizer that the converter takes for the case, and the size of its vocabulary."""
    byte_level, pieces = (tmp_path_factory.mktemp(name) for name in ("byte_level", "pieces"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)
    tokenizer.save_pretrained(byte_level)
    llama_cpp.python("-c", _TRAINING, llama_cpp.source / "README.md", pieces / "tokenizer")

    merged = tmp_path_factory.mktemp("merged")
    merges = [("\u2581", "e"), ("e", "n"), ("en", "d"), ("\u2581", "\u2581")]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["\u2581", *string.ascii_lowercase, *map("".join, merges)]
    transformers.GemmaTokenizer({token: at for at, token in enumerate(tokens)}, merges).save_pretrained(merged)

    def folder_and_size(case):
        if case.startswith("gemma4"):
            return merged, len(transformers.AutoTokenizer.from_pretrained(merged))
        # transformers gives these two its own split into words, which the converter knows only with Qwen's tokens.
        if name := {"qwen2": "qwen2", "qwen3_5_moe_text": "qwen35"}.get(case):
            qwens = load_tokenizer(llama_cpp.source / f"models/ggml-vocab-{name}.gguf")
            qwens.save_pretrained(folder := tmp_path_factory.mktemp(name))
            return folder, len(qwens)
        return (pieces, 640) if case.startswith(("gemma", "phi3", "mis", "mix")) else (byte_level, 49216)

    return folder_and_size


def saved(model, tokenizer, folder):
    shutil.copytree(tokenizer, folder)
    model.save_pretrained(folder)
    if model.config.model_type == "qwen3_vl_moe":  # As it is published, which is all that the converter takes.
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        edit_tensors(folder, {name: each.mT.contiguous() for name, each in stored.items() if ".experts." in name})
    return folder


def tensors_of(file):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("case", CASES)
def test_a_family(llama_cpp, tokenizer_for, tmp_path, case):
    tokenizer, vocabulary = tokenizer_for(case)
    source = source_model(case, vocab_size=vocabulary)
    options = ["--no-mtp"] if case.startswith(("qwen3_next", "qwen3_5", "qwen4", "glm4_moe")) else []
    file = llama_cpp.convert(saved(source, tokenizer, tmp_path / "source"), tmp_path / "model.gguf", "f32", *options)
    assert_close_logits(load_quantized(file, torch.float32), source)
    if case not in _NEWER_THAN_THE_TOOLS:
        assert load_tokenizer(file)(TEXT)["input_ids"] == llama_cpp.tokens(file, TEXT)

    theirs = {name: np.atleast_1d(np.squeeze(values)) for name, values in tensors_of(file).items()}
    ours = converted(source, joins=case in ("qwen3_5_text", "qwen4_exp_text")).tensors
    torch.testing.assert_close(ours, {name: values.copy() for name, values in theirs.items()})

    if case in _NEWER_THAN_THE_TOOLS:
        quantized = llama_cpp.convert(tmp_path / "source", tmp_path / "q8.gguf", "q8_0", *options)
    else:
        quantized = llama_cpp.quantize(file, "Q4_K_M")
    model = load_quantized(quantized)
    # The first is made dense, and llama.cpp never quantizes the second.
    assert [name for name in dense_slots(model) if not name.endswith(("kv_b_proj", "per_layer_model_projection"))] == []
    assert_same_values(model, quantized)


def test_gemma_4s_assistant(llama_cpp, tokenizer_for, tmp_path):
    tokenizer, vocabulary = tokenizer_for("gemma4")
    source = assistant_model(vocab_size=vocabulary)
    file = llama_cpp.convert(saved(source, tokenizer, tmp_path / "source"), tmp_path / "model.gguf", "f32")
    assert_same_drafts(load_quantized(file, torch.float32), source)


# A file of gemma4_unified is one of gemma4_text.
@pytest.mark.parametrize("case", [case for case in CASES if case not in (*_NEWER_THAN_THE_TOOLS, "gemma4_unified")])
def test_llama_cpp_computes_the_same(llama_cpp, tmp_path, case):
    """The tools are older than the converter, and can't run its joined layers."""
    contents = converted(source_model(case, vocab_size=264))
    contents.keys |= tokenizer_keys()
    file = contents.write(tmp_path / "model.gguf")
    ids, theirs = llama_cpp.last_logits(file, _SENTENCE)
    assert (logits_of(load_quantized(file, torch.float32), ids)[-1] - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize(
    ("case", "is_apart"),
    [(case, False) for case in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_exp_text", "glm4_moe")]
    + [(case, True) for case in ("qwen3_5_text", "qwen4_exp_text", "glm4_moe_lite")],
)
def test_an_mtp_layer_comes_back_as_its_checkpoint_had_it(llama_cpp, tokenizer_for, tmp_path, case, is_apart):
    tokenizer, vocabulary = tokenizer_for(case)
    source, extras = with_mtp(case, vocab_size=vocabulary)
    folder = saved(source, tokenizer, tmp_path / "source")
    renamed = qwens_mtp_name if "qwen" in case else str
    stored = safetensors.torch.load_file(folder / "model.safetensors") | extras
    safetensors.torch.save_file({renamed(key): each for key, each in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    config |= {key: config[key][:2] for key in ("layer_types", "mlp_layer_types") if key in config}
    (folder / "config.json").write_text(json.dumps(config))
    if is_apart:
        llama_cpp.convert(folder, tmp_path, "f32", "--mtp")  # Given a folder, it chooses the file's name.
    file = llama_cpp.convert(folder, tmp_path / "model.gguf", "f32", *["--no-mtp"] * is_apart)
    assert ("blk.2.attn_norm.weight" in tensors_of(file)) != is_apart
    model = load_quantized(file, torch.float32)
    state = source.state_dict() | extras
    expected = {renamed(key): each for key, each in state.items() if key.startswith("model.layers.2.")}
    torch.testing.assert_close(skipped.kept_by(model).tensors, expected)


def test_every_type_as_llama_quantize_writes_it(llama_cpp, tmp_path):
    contents = converted(source_model("mixtral", vocab_size=264, num_experts_per_tok=3))
    contents.keys |= tokenizer_keys()
    file = contents.write(tmp_path / "model.gguf")
    statistics = tmp_path / "imatrix.gguf"  # The smallest types can't be made without them.
    llama_cpp.tool("imatrix", "-m", file, "-f", llama_cpp.source / "LICENSE", "-c", 128, "-o", statistics, "-t", 1)
    for kind in GGUF_TYPES:
        chosen = [word for stem in ("attn_q", "ffn_") for word in ("--tensor-type", f"{stem}={kind.lower()}")]
        quantized = llama_cpp.quantize(file, "Q4_K_M", "--imatrix", statistics, *chosen)
        model = load_quantized(quantized, torch.float32)
        assert_same_values(model, quantized)
        assert_close_logits(model, unpacked(quantized))
        assert GgufFile(quantized).tensors()["blk.0.ffn_up_exps.weight"].type == kind and not dense_slots(model)


def test_a_file_that_llama_cpp_has_split(llama_cpp, tmp_path):
    file = converted(source_model("qwen3_moe")).quantized("Q8_0").write(tmp_path / "whole.gguf")
    llama_cpp.tool("gguf-split", "--split-max-tensors", 10, "--no-tensor-first-split", file, tmp_path / "m-Q8_0")
    assert len({tensor.path for tensor in GgufFile(f"{tmp_path}:Q8_0").tensors().values()}) == 3
    assert torch.equal(logits_of(load_quantized(f"{tmp_path}:Q8_0")), logits_of(load_quantized(file)))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", whole_models.MODELS)
def test_llama_cpp_runs_the_random_files_as_we_do(llama_cpp, tmp_path, shape, recipe):
    file = tmp_path / "model.gguf"
    write_random_gguf(file, small_config(shape), recipe, mtp="3.5" in shape, tokenizer=True)
    ids, theirs = llama_cpp.last_logits(file, _SENTENCE)
    assert load_tokenizer(file)(_SENTENCE)["input_ids"] == ids[0].tolist()
    # llama.cpp rounds its activations to int8.
    assert (logits_of(load_quantized(file, torch.float32), ids)[-1] - theirs).norm() < 0.1 * theirs.norm()
    write_random_gguf(file, small_config(shape), recipe)
    assert "tg2" in llama_cpp.tool("bench", "-m", file, "-p", 2, "-n", 2, "-r", 1, "-t", 1).stdout


@pytest.mark.parametrize("shape", whole_models.MODELS)
def test_a_random_q4_k_m_has_the_types_that_llama_quantize_chooses(llama_cpp, tmp_path, shape):
    file = tmp_path / "model.gguf"
    write_random_gguf(file, small_config(shape, whole_models.MODELS[shape]))
    again = llama_cpp.quantize(file, "Q4_K_M", "--allow-requantize")
    ours, theirs = ({name: each.type for name, each in GgufFile(one).tensors().items()} for one in (file, again))
    assert ours == theirs
