"""Reads one JSON object of quantization settings, so that no entry goes unnoticed."""

from collections.abc import Collection, Mapping
from typing import Any

_MATCH_SECONDS = 0.1


def word(value: object) -> str:
    return str(value).strip().lower()


class Settings:
    """A reader asks for each entry that it honours, and `refuse_the_rest` then names any other."""

    def __init__(self, name: str, entries: object, prefix: str = "", may_be_empty: bool = False) -> None:
        if not isinstance(entries, Mapping) or not (entries or may_be_empty):
            raise ValueError(f"{name} is {entries!r}; expected a JSON object with entries")
        self.entries: Mapping[str, Any] = entries
        self._prefix = prefix
        self._asked: set[str] = set()

    def get(self, *names: str, default: Any = None) -> Any:
        """`names` are synonyms."""
        self._asked.update(names)
        return next((self.entries[name] for name in names if self.entries.get(name) is not None), default)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default=default)
        if value not in (True, False):
            raise ValueError(f"{self._prefix}{name} is {value!r}; expected true or false")
        return bool(value)

    def choice(self, name: str, *allowed: str) -> str | None:
        value = self.get(name)
        if value is not None and word(value) not in allowed:
            raise ValueError(
                f"{self._prefix}{name} is {value!r}, which is unsupported; expected {' or '.join(allowed)}"
            )
        return None if value is None else word(value)

    def group_size(self, *names: str, default: int) -> int:
        """-1 means a whole row."""
        value = self.get(*names, default=default)
        if type(value) is not int or value < -1:
            raise ValueError(f"{self._prefix}{names[0]} is {value!r}; expected a positive integer, or -1")
        return value or -1

    def names(self, name: str) -> list[str]:
        """A list of strings, or of lists of them."""
        value = self.get(name, default=[])
        items = value if isinstance(value, list) else [value]
        flat = [each for item in items for each in (item if isinstance(item, list) else [item])]
        if not all(isinstance(each, str) for each in flat):
            raise ValueError(f"{self._prefix}{name} is {value!r}; expected a list of names")
        return flat

    def require_four_bits(self, *names: str) -> None:
        if (bits := self.get(*names)) != 4:
            raise ValueError(
                f"{self._prefix}{names[0]} is {bits!r}; only 4-bit weights load, and others are unsupported"
            )

    def refuse_the_rest(self, harmless: Collection[str]) -> None:
        """An entry that is null, false or empty is switched off, whatever it would mean."""
        for name, value in self.entries.items():
            is_off = value is None or value is False or value in ("", [], {})
            if name not in self._asked and name not in harmless and not is_off:
                raise ValueError(
                    f"the setting {self._prefix}{name} is unsupported, and may change the result: {value!r}"
                )


def matches(pattern: str, layer: str) -> bool:
    """The pattern comes from a file, and `re` can't limit its time."""
    import regex

    try:
        return regex.match(pattern, layer, timeout=_MATCH_SECONDS) is not None
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"the pattern {pattern!r} can't be matched: {error}") from None
