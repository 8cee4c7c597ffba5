"""Makes text from a file safe to print."""

import unicodedata

# Control characters, and the separators of lines and paragraphs. A lone surrogate can't be encoded.
_UNSAFE = ("Cc", "Cs", "Zl", "Zp")
# Unicode's Bidi_Control characters, which reorder the text around them. Emoji and some scripts need the other formats.
_REORDERING = frozenset(map(chr, (0x061C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A))))
_MAX_LINE = 2000


def printable(text: str, keep: str = "") -> str:
    """Spells out each character that a terminal would act on, apart from those in `keep`."""
    return "".join(ascii(c)[1:-1] if _is_unsafe(c) and c not in keep else c for c in text)


def _is_unsafe(character: str) -> bool:
    return unicodedata.category(character) in _UNSAFE or character in _REORDERING


def one_line(message: object) -> str:
    line = " ".join(part.strip() for part in str(message).split("\n") if part.strip())
    return printable(line if len(line) <= _MAX_LINE else f"{line[: _MAX_LINE // 2]} ... {line[-_MAX_LINE // 2 :]}")
