"""The table of plans that `vllm-rocm tune` has measured. docs/tuning.md describes the file.

An entry only ever names a plan. It is used if the planner offers that plan for the call, so none can be wrong.
"""

import fcntl
import functools
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_rocm import _plan
from vllm_rocm._cards import Card

FORMAT = "vllm_rocm tuning table"
VERSION = 1
MOST_BYTES = 1 << 20

Entries = dict[str, str]


def path() -> Path:
    default = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/vllm_rocm/tuning.json"
    # Path.expanduser raises for a user with no home, as in some containers.
    return Path(os.path.expanduser(os.environ.get("VLLM_ROCM_TUNING") or default))  # noqa: PTH111


def card_key(card: Card) -> str:
    return f"{card.name}, {card.arch.id}, {card.arch.compute_units} CUs"


def call_key(dtype: str, n: int, m: int, k: int, group: int = 0) -> str:
    """Token counts share a plan up to the next power of two."""
    return f"{dtype} n={1 << (n - 1).bit_length()} m={m} k={k}" + (f" int4 group={group}" if group else "")


def read(file: Path) -> dict[str, Entries]:
    """Each card's entries. A ValueError says what is wrong with the file."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(MOST_BYTES + 1)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ValueError(f"it can't be read: {error.strerror}") from None
    if len(raw) > MOST_BYTES:
        raise ValueError(f"it is over the limit of {MOST_BYTES} bytes")
    try:
        table: Any = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise ValueError("it is not a tuning table")
    if table.get("version") != VERSION:
        raise ValueError(f"its version is {table.get('version')!r}, and this release reads {VERSION}")
    cards = table.get("cards")
    if not isinstance(cards, dict) or not all(
        isinstance(entries, dict) and all(isinstance(plan, str) for plan in entries.values())
        for entries in cards.values()
    ):
        raise ValueError("its cards do not each map calls to plans")
    return cards


def save(card: Card, entries: Entries) -> None:
    """Adds to the table. A reader, or an interrupt, sees all of the change or none of it."""
    file = path().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # Two cards may be tuned at once.
        cards = read(file)
        cards.setdefault(card_key(card), {}).update(entries)
        text = json.dumps({"format": FORMAT, "version": VERSION, "cards": cards}, indent=1, sort_keys=True) + "\n"
        if len(text) > MOST_BYTES:
            raise ValueError(f"it would grow past the limit of {MOST_BYTES} bytes")
        _replace(file, text)
    finally:
        os.close(folder)
    forget()


def _replace(file: Path, text: str) -> None:
    descriptor, name = tempfile.mkstemp(dir=file.parent, prefix=f".{file.name}.")
    try:
        with os.fdopen(descriptor, "w") as stream:
            stream.write(text)
            stream.flush()
            os.fchmod(descriptor, file.stat().st_mode if file.exists() else 0o644)
            os.fsync(descriptor)
        Path(name).replace(file)
    finally:
        Path(name).unlink(missing_ok=True)


@functools.cache
def _entries(card: Card) -> Entries:
    try:
        cards = read(path())
        if cards and card_key(card) not in cards and not card.is_simulated:
            raise ValueError(f"it is for {'; '.join(cards)}, and this card is {card_key(card)}")
    except ValueError as error:
        warnings.warn(f"vllm_rocm ignores the tuning table {path()} and uses its defaults: {error}", stacklevel=2)
        return {}
    return cards.get(card_key(card), {})


def is_tuned(card: Card) -> bool:
    return bool(_entries(card))


def lookup(card: Card, key: str) -> str | None:
    return _entries(card).get(key)


def plan_named(name: str, key: str, offered: Sequence[_plan.Plan]) -> _plan.Plan | None:
    found = next((plan for plan in offered if repr(plan) == name), None)
    # An entry may have been timed through another op of the same shape, so only one that names no kernel is news.
    if found is None and not re.fullmatch(r"\w+_gemm<[\w, ]+> k_waves=\d+ teams=\d+ slices=\d+", name):
        warnings.warn(f"vllm_rocm ignores the tuning entry {key!r}: {name!r} is not a plan", stacklevel=2)
    return found


_forgetters: list[Callable[[], None]] = [_entries.cache_clear]


def remembered(function: Callable[..., Any]) -> Any:
    """Caches decisions that depend on the table, until it changes."""
    cached = functools.lru_cache(maxsize=4096)(function)
    _forgetters.append(cached.cache_clear)
    return cached


def forget() -> None:
    for clear in _forgetters:
        clear()
