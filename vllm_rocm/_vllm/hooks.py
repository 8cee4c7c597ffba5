"""Checks that a hook of vLLM's still is what it was in the release that the plugin was written for."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

KNOWN_VERSION = "0.36.0"


class HookChangedError(Exception):
    pass


def require_attributes(owner: Any, names: str) -> None:
    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        raise HookChangedError(f"{owner.__name__} has no {', '.join(missing)}")


def require_instance_attributes(kind: Any, names: str) -> None:
    """For attributes that we set, whose renaming would raise no error. It reads the constructor's code."""
    mentioned = inspect.unwrap(kind.__init__).__code__.co_names
    if missing := [name for name in names.split() if name not in mentioned]:
        raise HookChangedError(f"{kind.__name__} no longer sets {', '.join(missing)}")


def require_concrete(ours: Any) -> None:
    if missing := ours.__abstractmethods__:
        raise HookChangedError(f"{ours.__name__} also needs {', '.join(sorted(missing))}")


def require_schema(theirs: Any, ours: Any) -> None:
    """Their op takes the arguments of ours, and any other argument has a default."""
    names = {argument.name for argument in ours._schema.arguments}

    def essentials(op: Any) -> list[tuple[str, str, bool]]:
        arguments = (each for each in op._schema.arguments if each.name in names or not each.has_default_value())
        return [(each.name, str(each.type), each.is_write) for each in (*arguments, *op._schema.returns)]

    if essentials(theirs) != essentials(ours):
        found, known = ("(" + str(op._schema).partition("(")[2] for op in (theirs, ours))
        raise HookChangedError(f"the schema of {theirs.name()} is {found}, not {known}")


def replace(owner: Any, name: str, value: Any) -> None:
    """For what vLLM offers no registry. All such changes go through here, so that a test can undo them."""
    setattr(owner, name, value)


def replace_kernel(space: torch.library.Library, name: str, kernel: Callable[..., Any], key: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        space.impl(name, kernel, key, allow_override=True)
