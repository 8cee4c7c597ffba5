"""Makes text from a file safe to print."""

import unicodedata

# Control characters, and the separators of lines and paragraphs. A lone surrogate can't be encoded.
_UNSAFE = ("Cc", "Cs", "Zl", "Zp")
_MAX_LINE = 2000


def printable(text: str, keep: str = "") -> str:
    """Spells out each character that a terminal would act on, apart from those in `keep`."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSAFE and c not in keep else c for c in text)


def one_line(message: object) -> str:
    line = " ".join(part.strip() for part in str(message).split("\n") if part.strip())
    return printable(line if len(line) <= _MAX_LINE else f"{line[: _MAX_LINE // 2]} ... {line[-_MAX_LINE // 2 :]}")
