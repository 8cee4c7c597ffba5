"""A file's tokenizer, chat template and stop tokens. tests/writers/ compares the tokens with llama.cpp's."""

import jinja2
import pytest
import torch
import transformers

from tests.checkpoints import write_tokenizer
from tests.transformers.gguf.cases import source_model
from tests.transformers.gguf.converter import converted, tokenizer_keys
from vllm_rocm import load_quantized, load_tokenizer

_CHAT = [{"role": "user", "content": "he"}]


@pytest.fixture
def written(path):
    """Takes the tokenizer's keys, and those to change by the ends of their names. None removes one."""
    contents = converted(source_model("llama", vocab_size=272))

    def write(keys=None, template=None, **changes):
        keys = (keys or tokenizer_keys()) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        keys |= {"tokenizer.chat_template": template} if template else {}
        contents.keys = {key: value for key, value in (contents.keys | keys).items() if value is not None}
        return contents.write(path)

    return write


def pieces(tokenizer, text):
    ids = tokenizer(text)["input_ids"]
    assert tokenizer.decode(ids).removeprefix("<s>") == text
    return [tokenizer.decode(each) for each in ids]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("smollm", ["he", " ", "1", "2"]),
        ("gpt-2", ["he", " ", "12"]),
        ("llama-bpe", ["<s>", "he", " ", "12"]),
    ],
)
def test_the_files_own_split_into_words(written, pre, expected):
    assert pieces(load_tokenizer(written(pre=pre)), "he 12") == expected


def test_tokens_that_are_found_whole(written):
    tokenizer = load_tokenizer(written())
    assert pieces(tokenizer, "he<think><|im_end|>") == ["he", "<think>", "<|im_end|>"]
    assert tokenizer.decode([260, 263], skip_special_tokens=True) == "<think>"
    assert len(tokenizer) == 264


def test_what_is_put_around_a_text(written):
    assert load_tokenizer(written(add_bos_token=True, add_eos_token=True))("he")["input_ids"] == [261, 256, 262]
    assert load_tokenizer(written(pre="llama-bpe", add_bos_token=False, add_eos_token=False))("he")["input_ids"] == [
        256
    ]


def _sentencepiece_keys():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "a", "b", "ab", "\u2581a"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [6] * 256 + [1] * 5}
    keys["scores"] = [0.0] * 259 + [-9.0, -9.0, -9.0, -2.0, -1.0]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(written):
    """Its first three tokens have their roles even where no key says so, as in llama.cpp."""
    path = written(_sentencepiece_keys())
    tokenizer = load_tokenizer(path)
    assert tokenizer("abab\u00e9")["input_ids"] == [1, 263, 261, 262, 3 + 0xC3, 3 + 0xA9]
    assert tokenizer.decode([1, 263, 261, 262, 3 + 0xC3, 3 + 0xA9], skip_special_tokens=True) == "abab\u00e9"
    assert (tokenizer.unk_token, tokenizer.eos_token) == ("<unk>", "</s>")
    assert load_quantized(path).generation_config.eos_token_id == 2
    assert load_tokenizer(written(_sentencepiece_keys(), add_space_prefix=False))("ab")["input_ids"] == [1, 262]


def test_the_chat_templates(written):
    tokenizer = load_tokenizer(written())
    assert tokenizer.apply_chat_template(_CHAT, tokenize=False) == "user:he<|im_end|>"
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "{{ bos_token }}tools"}
    tokenizer = load_tokenizer(written(tokenizer_keys() | named))
    assert tokenizer.apply_chat_template(_CHAT, tokenize=False) == "user:he<|im_end|>"
    assert tokenizer.apply_chat_template(_CHAT, chat_template="tool_use", tokenize=False) == "<s>tools"


def test_a_files_text_runs(written, tmp_path):
    """A chat template that reaches for Python's attributes is in transformers' sandbox."""
    mark = tmp_path / "mark"
    tokenizer = load_tokenizer(written(template=f"{{{{ cycler.__init__.__globals__.os.mkdir('{mark}') }}}}"))
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template(_CHAT)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("controls", "named", "ends"),
    [
        (("<s>", "<|endoftext|>", "<|im_end|>"), {}, [262, 263]),
        (("[gMASK]", "<|endoftext|>", "<|user|>", "<|observation|>"), {"eot": 263, "eom": 264}, [262, 263, 264]),
        (("<s>", "<|return|>", "<|end|>", "<|call|>"), {}, [262, 264]),
        (("<s>", "<|endoftext|>", "<|end|>", "<|calls|>", "<|flush|>"), {}, [262, 264, 265]),
        (("<s>", "<|endoftext|>", "<|end|>"), {"eot": 2**32 - 1}, [262, 263]),
    ],
)
def test_the_stop_tokens(written, controls, named, ends):
    path = written(tokenizer_keys(controls=controls), **{f"{role}_token_id": each for role, each in named.items()})
    assert load_quantized(path).generation_config.eos_token_id == ends


def test_an_ordinary_token_that_a_key_names_stays_ordinary(written):
    """Some files give the numbers of "," or "!" for roles that the model has no token for."""
    path = written(pre="gpt-2", bos_token_id=ord("h") - ord("!"), padding_token_id=ord("1") - ord("!"))
    tokenizer = load_tokenizer(path)
    assert pieces(tokenizer, "he 12") == ["he", " ", "12"]
    assert tokenizer.decode(tokenizer("h1")["input_ids"], skip_special_tokens=True) == "h1"
    assert load_quantized(path).generation_config.pad_token_id is None  # Or `generate` would mask it in a prompt.


def test_a_control_token_that_an_old_file_marks_as_ordinary(written):
    tokenizer = load_tokenizer(written(token_type=[1] * 264))
    assert pieces(tokenizer, "he<|im_end|><|endoftext|>") == ["he", "<|im_end|>", "<|endoftext|>"]
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "<|endoftext|>")


def test_a_tag_of_html_is_no_stop_token(written):
    """Qwen has </s> as an ordinary token, at which llama.cpp stops."""
    path = written(tokenizer_keys(controls=("<s>", "<|endoftext|>", "</s>")), token_type=[1] * 260 + [4, 3, 3, 1])
    assert load_quantized(path).generation_config.eos_token_id == 262
    assert pieces(load_tokenizer(path), "</s>") == list("</s>")


def test_generate_stops_at_the_end_of_a_turn(written):
    model = load_quantized(written())

    def choose(ids, scores):
        return scores.index_fill(1, torch.tensor([263 if ids.shape[1] == 3 else 7]), 1e4)

    output = model.generate(torch.tensor([[5]]), max_new_tokens=9, logits_processor=[choose])
    assert output.tolist() == [[5, 7, 7, 263]]


def test_the_tokenizer_can_be_saved(written, tmp_path):
    tokenizer = load_tokenizer(written(pre="llama-bpe"))
    tokenizer.save_pretrained(tmp_path / "saved")
    for again in (transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), load_tokenizer(tmp_path / "saved")):
        assert again("he 12<think>") == tokenizer("he 12<think>") and again.chat_template == tokenizer.chat_template


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "it has no tokenizer"),
        ({"model": "no_vocab"}, "it has no tokenizer"),
        ({"model": "t5"}, "its tokenizer is of the kind 't5', which is unsupported"),
        ({"pre": "chameleon"}, "its key tokenizer.ggml.pre is 'chameleon', which is unsupported"),
        ({"merges": ["h x"]}, "merge 'h x' is not of two tokens that make a third"),
    ],
)
def test_a_model_loads_without_its_tokenizer(written, changes, message):
    path = written(**changes)
    with pytest.raises(ValueError, match=message):
        load_tokenizer(path)
    assert load_quantized(path).generate(torch.tensor([[5]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 3)


def test_an_old_file_that_names_no_split_gets_a_warning(written):
    with pytest.warns(UserWarning, match="no key tokenizer.ggml.pre"):
        assert pieces(load_tokenizer(written(pre=None)), "he") == ["he"]


def test_a_folders_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="it has no tokenizer files"):
        load_tokenizer(tmp_path)
    write_tokenizer(tmp_path)
    assert load_tokenizer(tmp_path)("w5 w9")["input_ids"] == [5, 9]
