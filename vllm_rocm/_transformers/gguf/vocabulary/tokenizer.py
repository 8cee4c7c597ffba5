"""A tokenizer from a file's keys, which gives the tokens that llama.cpp does.

transformers' own needs an architecture that it knows. It also takes GPT-2's split for one that it lacks, such as
SmolLM2's or Granite's, and then gives other tokens for numbers and spaces.
"""

import warnings
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.gguf.keys import Keys
from vllm_rocm._transformers.gguf.vocabulary.special_tokens import PREFIX, is_plain_text, token_id, token_types
from vllm_rocm._transformers.gguf.vocabulary.word_splits import WORD_SPLITS, WordSplit

_SPACE = "\u2581"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_MAX_MERGED_LENGTH = 256  # Finding a token's merges takes time in the square of its length.


def tokenizer_of(file: GgufFile) -> Any:
    """Raises ValueError if the file has none, or one that is damaged or unsupported."""
    keys = Keys(file.keys, PREFIX)
    kind = keys.text("model", "none")
    if kind in ("none", "no_vocab"):
        raise ValueError("it has no tokenizer")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its tokenizer is of the kind {kind!r}, which is unsupported; expected gpt2, llama or gemma4")
    tokens = keys.texts("tokens")
    types = token_types(keys)
    numbers = {name: token_id(keys, role, len(tokens)) for name, role in _ROLES.items()}
    named = {name: tokens[number] for name, number in numbers.items() if number is not None}
    if kind == "gpt2":
        split = _word_split(keys)
        backend = _byte_level(keys, tokens, split)
    else:
        backend = _sentencepiece(keys, tokens, types, lists_merges=kind == "gemma4")
    # Phi-3's own tokenizer drops the spaces after its chat's tokens, and no key says so.
    backend.add_tokens(_whole_tokens(tokens, types, strips=kind == "llama" and file.architecture == "phi3"))
    # Gemma 4 fails without its first token, which its early files don't ask for.
    adds_bos = kind == "gemma4" or keys.flag("add_bos_token", kind == "llama" or split.adds_bos)
    backend.post_processor = _ends(keys, backend, named, adds_bos=adds_bos)
    # transformers finds a named token before it cuts a text, and leaves it out as it decodes.
    ids = backend.get_vocab()
    special = {name: token for name, token in named.items() if not is_plain_text(keys, ids[token])}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(file),
        clean_up_tokenization_spaces=False,
        name_or_path=file.name,
        model_input_names=["input_ids", "attention_mask"],
        **special,
    )


def _word_split(keys: Keys) -> WordSplit:
    if "pre" not in keys:
        message = f"vllm_rocm: the file has no key {PREFIX}pre, so text may be cut into other tokens than in training"
        warnings.warn(message, stacklevel=4)
    name = keys.text("pre", "default")
    if name not in WORD_SPLITS:
        raise ValueError(f"its key {PREFIX}pre is {name!r}, which is unsupported; use the original model's tokenizer")
    return WORD_SPLITS[name]


def _listed_merges(keys: Keys, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.texts("merges"):
        left, _, right = merge[1:].partition(" ")
        left = merge[:1] + left
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise ValueError(f"its tokenizer's merge {merge!r} is not of two tokens that make a third")
        merges.append((left, right))
    return merges


def _byte_level(keys: Keys, tokens: list[str], split: WordSplit) -> Tokenizer:
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = _listed_merges(keys, vocabulary)
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split.prefers_whole_words))
    if keys.flag("normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _merges_by_score(keys: Keys, vocabulary: dict[str, int], tokens: list[str], types: list[int]) -> Any:
    scores = keys.numbers("scores", len(tokens), [0.0] * len(tokens))
    pieces = {
        token: score
        for token, score, kind in zip(tokens, scores, types, strict=True)
        if kind in (TokenType.NORMAL, TokenType.USER_DEFINED) and len(token) <= _MAX_MERGED_LENGTH
    }
    # Equal scores come from a tokenizer.json, whose tokens are in the order of merging.
    if len(set(pieces.values())) == 1:
        pieces = {token: -vocabulary[token] for token in pieces}
    return generate_merges(vocabulary, pieces)


def _sentencepiece(keys: Keys, tokens: list[str], types: list[int], *, lists_merges: bool) -> Tokenizer:
    vocabulary = {token: number for number, token in enumerate(tokens)}
    unknown = next((token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.UNKNOWN), None)
    merges = _listed_merges(keys, vocabulary) if lists_merges else _merges_by_score(keys, vocabulary, tokens, types)
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    if keys.flag("add_space_prefix", not lists_merges):
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), backend.normalizer])
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    return backend


def _whole_tokens(tokens: list[str], types: list[int], *, strips: bool) -> list[AddedToken]:
    """These are found in a text before it is cut."""
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    unstripped = ("<unk>", "<s>", "<|endoftext|>")
    return [
        AddedToken(token, normalized=False, special=kind in special, rstrip=strips and token not in unstripped)
        for token, kind in zip(tokens, types, strict=True)
        if token and kind in (*special, TokenType.USER_DEFINED)
    ]


def _ends(keys: Keys, backend: Tokenizer, named: dict[str, str], *, adds_bos: bool) -> Any:
    """What is put around a text. The template has names of its own for the two, since a token may hold any text."""
    wanted = {"bos_token": adds_bos, "eos_token": keys.flag("add_eos_token", False)}
    added = {name: named[name] for name, is_wanted in wanted.items() if is_wanted and name in named}
    first, second = (
        [name for name in ("bos_token", text, "eos_token") if name in (text, *added)] for text in ("$A", "$B")
    )
    tokens = [{"id": name, "ids": [backend.token_to_id(text)], "tokens": [text]} for name, text in added.items()]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=tokens)


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    """transformers runs it in Jinja's sandbox."""
    keys = Keys(file.keys, "tokenizer.")
    default = keys.text("chat_template", None)
    others = {name: keys.text(f"chat_template.{name}") for name in keys.texts("chat_templates", [])}
    return others | ({"default": default} if default else {}) if others else default
