"""The tokens that start, pad and end a text."""

import re
from typing import Any

from gguf import TokenType

from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.gguf.keys import Keys

PREFIX = "tokenizer.ggml."

_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names one end token, and a chat model has several. llama.cpp knows the others by their texts too.
_END_TEXTS = frozenset((
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>",
    "<|calls|>", "<|flush|>", "<end_of_turn>", "<eos>", "</s>", "<EOT>", "[EOT]", "[EOS]",
    "<\uff5cend\u2581of\u2581sentence\uff5c>", "<turn|>", "<|tool_response>", "<|eot|>", "[e~[",
))  # fmt: skip
_OF_SENTENCEPIECE = {"unknown": 0, "bos": 1, "eos": 2}  # Unless a key says otherwise.
_MARKUP = re.compile(r"[<\[].+[>\]]")


def token_id(keys: Keys, role: str, vocabulary: int) -> int | None:
    """Writers mark a token as absent with a number that is out of range."""
    default = _OF_SENTENCEPIECE.get(role, -1) if keys.text("model", None) == "llama" else -1
    number = keys.size(f"{role}_token_id", default, least=-(2**63), most=2**64)
    return number if 0 <= number < vocabulary else None


def token_types(keys: Keys) -> list[int]:
    """Older files mark some of the tokens that end a text as ordinary."""
    tokens = keys.texts("tokens", [])
    types = keys.numbers("token_type", len(tokens), [TokenType.NORMAL] * len(tokens))
    for number, text in enumerate(tokens):
        if text in _END_TEXTS and text != "</s>":  # Some vocabularies have that one as a tag of HTML.
            types[number] = TokenType.CONTROL
    return types


def is_plain_text(keys: Keys, number: int) -> bool:
    """Some files give a role that the model has no token for to a token such as ","."""
    tokens = keys.texts("tokens", [])
    return (
        number < len(tokens) and token_types(keys)[number] == TokenType.NORMAL and not _MARKUP.fullmatch(tokens[number])
    )


def token_settings(file: GgufFile, vocabulary: int, first_end: int | None) -> dict[str, Any]:
    """As a config and a generation config name them. A model that computes with an end token takes the first."""
    keys = Keys(file.keys, PREFIX)
    named = (token_id(keys, role, vocabulary) for role in _END_KEYS)
    ends = [number for number in dict.fromkeys([first_end, *named, *_ends_by_text(keys)]) if number is not None]
    ends = [number for number in ends if number < vocabulary]
    padding = token_id(keys, "padding", vocabulary)
    return {
        "bos_token_id": token_id(keys, "bos", vocabulary),
        "pad_token_id": None if padding is None or is_plain_text(keys, padding) else padding,
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }


def suppressed_tokens(file: GgufFile, vocabulary: int) -> list[int] | None:
    numbers = Keys(file.keys, PREFIX).numbers("suppress_tokens", range(vocabulary + 1), [])
    return [int(number) for number in numbers if 0 <= number < vocabulary] or None


def _ends_by_text(keys: Keys) -> list[int]:
    tokens = enumerate(zip(keys.texts("tokens", []), token_types(keys), strict=True))
    found = {text: number for number, (text, kind) in tokens if text in _END_TEXTS and kind == TokenType.CONTROL}
    # gpt-oss and Solar end their reasoning with <|end|>, and then go on to their answer.
    if "<|return|>" in found or "<|flush|>" in found:
        found.pop("<|end|>", None)
    return list(found.values())
