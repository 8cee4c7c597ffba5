"""A file's keys, each checked for its type as it is asked for."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vllm_rocm._transformers.checkpoint.configs import MAX_COUNT

_REQUIRED: Any = object()
_MAX_SIZE = 1 << 30


class Keys:
    """Those that start with one prefix, under the rest of their names. It notes which have been asked for."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.prefix = prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._unread = dict(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def size(self, key: str, default: Any = _REQUIRED, *, least: int = 1, most: int = _MAX_SIZE) -> Any:
        """A file may give one for each layer, and they must then be equal."""
        value = self._values.get(key)
        if isinstance(value, np.ndarray) and len(value) and (value == value[0]).all():
            self._values[key] = value[0].item()
        expected = f"one integer from {least} to {most}"
        return self._get(key, default, expected, lambda value: type(value) is int and least <= value <= most)

    def count(self, key: str, default: Any = _REQUIRED, *, least: int = 1) -> Any:
        """Of things for each of which transformers makes an object, such as layers."""
        return self.size(key, default, least=least, most=MAX_COUNT)

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        """A float32 is given as the shortest decimal that rounds to it, which is what the converter was given."""
        expected = "a finite number that is not negative"
        value = self._get(key, default, expected, lambda value: type(value) in (int, float) and 0 <= value < 3e38)
        return float(str(np.float32(value))) if key in self else value

    def positive(self, key: str, default: Any = _REQUIRED) -> Any:
        self._get(key, default, "a number above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf)
        return self.number(key, default)

    def flag(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, "true or false", lambda value: type(value) is bool)

    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, "a string", lambda value: isinstance(value, str))

    def texts(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, "strings", lambda value: isinstance(value, list))

    def numbers(self, key: str, length: int | range, default: Any = _REQUIRED) -> Any:
        lengths = length if isinstance(length, range) else range(length, length + 1)
        expected = f"up to {lengths[-1]} numbers" if len(lengths) > 1 else f"{length} numbers"
        values = self._get(
            key, default, expected, lambda value: isinstance(value, np.ndarray) and len(value) in lengths
        )
        return values.tolist() if key in self else values

    def integers(self, key: str, length: int, *, least: int = 1, most: int = _MAX_SIZE) -> list[int]:
        values = self.numbers(key, length)
        expected = f"integers from {least} to {most}"
        self._get(key, None, expected, lambda _: all(type(each) is int and least <= each <= most for each in values))
        return values

    def each_layer(self, key: str, layers: int, *, least: int = 1) -> list[int]:
        """A file may give one size for them all."""
        return self.integers(key, layers, least=least) if self.is_array(key) else [self.size(key, least=least)] * layers

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(key), np.ndarray)

    def expect(self, key: str, supported: object) -> None:
        """For a key that may be absent, and otherwise has one value that we can honour."""
        self._get(key, None, repr(supported), lambda value: not isinstance(value, np.ndarray) and value == supported)

    def ignore(self, *starts: str) -> None:
        self._unread = {key: value for key, value in self._unread.items() if not key.startswith(starts)}

    def unread(self) -> list[str]:
        """llama.cpp's own writer gives every number that it knows, with a zero for those that don't apply."""
        return [self.prefix + key for key, value in self._unread.items() if type(value) not in (int, float) or value]

    def _get(self, key: str, default: Any, expected: str, fits: Callable[[Any], bool]) -> Any:
        self._unread.pop(key, None)
        if key not in self._values:
            if default is _REQUIRED:
                raise ValueError(f"it has no key {self.prefix}{key}")
            return default
        value = self._values[key]
        if not fits(value):
            shown = value[:8].tolist() if isinstance(value, np.ndarray) else value
            raise ValueError(f"its key {self.prefix}{key} is {reprlib.repr(shown)}; expected {expected}")
        return value
