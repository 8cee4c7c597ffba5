"""SmolLM2 and Granite 3.1 1B, as llama.cpp's tools convert them to Q4_K_M."""

from typing import NamedTuple

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.generation import fused
from tests.transformers.gguf.cases import assert_close_logits, assert_same_values, logits_of, unpacked
from tests.writers.llama_cpp import SMOLLM2, TEXT
from vllm_rocm import load_quantized, load_tokenizer
from vllm_rocm._transformers.layers.slots import dense_slots

pytestmark = pytest.mark.slow

_CHAT = [{"role": "user", "content": "What is the capital of France?"}]
_START = "The three largest planets of the solar system, in order of size, are"


class Converted(NamedTuple):
    folder: str
    whole: object  # In bfloat16, as the source is.
    quantized: object


@pytest.fixture(scope="module", params=[SMOLLM2, "ibm-granite/granite-3.1-1b-a400m-instruct"], ids=["smol", "granite"])
def files(request, llama_cpp, tmp_path_factory):
    folder = snapshot_download(request.param, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    whole = llama_cpp.convert(folder, tmp_path_factory.mktemp("real") / "model.gguf", "bf16")
    converted = Converted(folder, whole, llama_cpp.quantize(whole, "Q4_K_M"))
    yield converted
    converted.whole.unlink()
    converted.quantized.unlink()


def test_the_unquantized_file_is_the_source(files):
    source = transformers.AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.float32)
    model = load_quantized(files.whole, torch.float32)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert_close_logits(model, source)


def test_the_tokenizer_is_the_sources_and_llama_cpps(files, llama_cpp):
    ours, theirs = load_tokenizer(files.quantized), transformers.AutoTokenizer.from_pretrained(files.folder)
    assert ours(TEXT)["input_ids"] == llama_cpp.tokens(files.quantized, TEXT) == theirs(TEXT)["input_ids"]
    assert ours.apply_chat_template(_CHAT) == theirs.apply_chat_template(_CHAT)


def test_every_matrix_is_packed_without_loss(files):
    model = load_quantized(files.quantized)
    assert not dense_slots(model) and model.lm_head.weight is model.model.embed_tokens.weight
    assert (
        sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) < 1.05 * files.quantized.stat().st_size
    )
    assert_same_values(model, files.quantized)


def test_the_fused_decoder_is_as_near_to_fp32_as_llama_cpp(files, llama_cpp, one_backend):
    """llama.cpp rounds its activations to int8, so it is no exact reference."""
    ids, theirs = llama_cpp.last_logits(files.quantized, _START)
    exact = logits_of(unpacked(files.quantized), ids)[-1]
    model = load_quantized(files.quantized, device=one_backend.device)
    ours = fused(model, ids.to(one_backend.device), 2).logits[0][0].cpu()
    our_error, their_error = ((each.log_softmax(0) - exact.log_softmax(0)).std() for each in (ours, theirs))
    assert their_error < 0.1 * exact.std() and our_error < 1.5 * their_error
    assert ours.argmax() == theirs.argmax()


def test_it_answers_and_stops(files, one_backend):
    tokenizer = load_tokenizer(files.quantized)
    ids = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    model = load_quantized(files.quantized, device=one_backend.device)
    answer = fused(model, ids.to(one_backend.device), 40).sequences[0, ids.shape[1] :]
    assert "Paris" in tokenizer.decode(answer) and answer[-1] == tokenizer.eos_token_id
