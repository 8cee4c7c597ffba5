"""A file's tokenizer gives llama.cpp's tokens."""

import unicodedata

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.transformers.gguf.converter import Contents
from tests.writers.llama_cpp import TEXT, WORDS
from vllm_rocm import load_tokenizer
from vllm_rocm._transformers.gguf.vocabulary.word_splits import WORD_SPLITS

pytestmark = pytest.mark.slow

# The others in its source are BERT's, whose kind is unsupported.
_WITH_CASES = (
    "command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact "
    "starcoder"
)
_NEWER_THAN_THE_TOOLS = ("glm5", "mellum2", "minicpm5", "talkie", "pixtral")
# The tools only approximate these. They cut before a combining mark, and for Kimi not before a capital.
_APPROXIMATED = ("tekken", "gpt-4o", "llama4", "kanana2", "minimax-m2", "kimi-k2")
_PLAINER = "".join(character for character in WORDS if not unicodedata.category(character).startswith("M"))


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
    text = "".join(letters[byte] for byte in (WORDS + _PLAINER + _PLAINER.lower()).encode())
    runs = dict.fromkeys(text[start : start + size] for size in range(2, 25) for start in range(len(text) - size + 1))
    tokens = [*letters.values(), *runs]
    merges = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    keys = {"model": "gpt2", "tokens": tokens, "token_type": [1] * len(tokens), "merges": merges, "bos_token_id": 0}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("name", [name for name in WORD_SPLITS if name not in _NEWER_THAN_THE_TOOLS])
def test_each_split_into_words(llama_cpp, greedy_vocabulary, tmp_path, name):
    file = Contents("llama", greedy_vocabulary | {"tokenizer.ggml.pre": name}, {}).write(tmp_path / "words.gguf")
    tokenizer = load_tokenizer(file)
    text = _PLAINER.lower() if name == "kimi-k2" else _PLAINER if name in _APPROXIMATED else WORDS
    ours, theirs = tokenizer(text)["input_ids"], llama_cpp.tokens(file, text)
    assert tokenizer.convert_ids_to_tokens(ours) == tokenizer.convert_ids_to_tokens(theirs)
