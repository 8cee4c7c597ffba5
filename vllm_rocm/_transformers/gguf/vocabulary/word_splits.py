"""How a byte-level vocabulary cuts text into words before it merges. A file only has a name for that."""

from typing import NamedTuple

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS


class WordSplit(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it has left.
    prefers_whole_words: bool = False  # A word that is a token is taken as it is, whatever the merges say.
    adds_bos: bool = False  # Unless the file says otherwise.


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3 = GGUF_PRE_TOKENIZER_SPLITS["llama3"]
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# Its words are the letters that have a case, as of Unicode 10.
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10D0}-\x{10FF}\x{1D400}-\x{1D7FF}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_KIMI_K2 = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SEED_CODER = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_BY_NAMES = {
    "default": WordSplit((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4": WordSplit((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": WordSplit((r"\p{N}", _GPT2)),
    "falcon": WordSplit((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": WordSplit(
        (_LLAMA3,), prefers_whole_words=True, adds_bos=True
    ),
    "minicpm5": WordSplit((r"\p{N}{1,3}", _LLAMA3), prefers_whole_words=True),
    "viking": WordSplit((" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+", r"\p{N}")),
    "tekken pixtral": WordSplit((GGUF_PRE_TOKENIZER_SPLITS["tekken"],), prefers_whole_words=True, adds_bos=True),
    "chatglm-bpe": WordSplit((_LLAMA3,)),
    "glm4 glm5": WordSplit((_LLAMA3,), prefers_whole_words=True),
    "stablelm2 hunyuan solar-open": WordSplit((GGUF_PRE_TOKENIZER_SPLITS["qwen2"],)),
    "deepseek-v3 joyai-llm": WordSplit(_DEEPSEEK_V3),
    "deepseek-llm": WordSplit(_DEEPSEEK_LLM),
    "deepseek-coder": WordSplit((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "kimi-k2": WordSplit((_KIMI_K2,)),
    "seed-coder": WordSplit((_SEED_CODER,)),
}

WORD_SPLITS = {name: WordSplit((pattern,)) for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()}
WORD_SPLITS |= {name: split for names, split in _BY_NAMES.items() for name in names.split()}
