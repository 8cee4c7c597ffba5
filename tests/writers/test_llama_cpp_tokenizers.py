"""A file's tokenizer gives llama.cpp's tokens."""

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.transformers.gguf.converter import Contents
from tests.writers.llama_cpp import TEXT
from vllm_rocm import load_tokenizer
from vllm_rocm._transformers.gguf.vocabulary.word_splits import WORD_SPLITS

pytestmark = pytest.mark.slow

# The others in its source are BERT's and Gemma 4's, whose kinds are unsupported.
_WITH_CASES = (
    "command-r deepseek-coder deepseek-llm falcon gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"
)


@pytest.mark.parametrize("name", _WITH_CASES.split())
def test_the_cases_in_its_source(llama_cpp, name):
    file = llama_cpp.source / f"models/ggml-vocab-{name}.gguf"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    tokenizer = load_tokenizer(file)
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        assert ids == list(map(int, line.split())), text
        assert tokenizer.decode(ids) == text
    assert tokenizer(TEXT)["input_ids"] == llama_cpp.tokens(file, TEXT)


@pytest.fixture(scope="module")
def greedy_vocabulary():
    """It has a token for every short run of the text's bytes, so that any other cut gives other tokens."""
    letters = bytes_to_unicode()
    text = "".join(letters[byte] for byte in TEXT.encode())
    runs = dict.fromkeys(text[start : start + size] for size in range(2, 25) for start in range(len(text) - size + 1))
    tokens = [*letters.values(), *runs]
    merges = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    keys = {"model": "gpt2", "tokens": tokens, "token_type": [1] * len(tokens), "merges": merges, "bos_token_id": 0}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("name", WORD_SPLITS)
def test_each_split_into_words(llama_cpp, greedy_vocabulary, tmp_path, name):
    file = Contents("llama", greedy_vocabulary | {"tokenizer.ggml.pre": name}, {}).write(tmp_path / "words.gguf")
    tokenizer = load_tokenizer(file)
    ours, theirs = tokenizer(TEXT)["input_ids"], llama_cpp.tokens(file, TEXT)
    assert tokenizer.convert_ids_to_tokens(ours) == tokenizer.convert_ids_to_tokens(theirs)
