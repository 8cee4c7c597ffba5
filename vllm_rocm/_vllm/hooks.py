"""Checks that a hook of vLLM's still is what it was in the release that the plugin was written for."""

import inspect
from collections.abc import Callable
from typing import Any

KNOWN_VERSION = "0.36.0"


class HookChangedError(Exception):
    pass


def require_parameters(function: Callable[..., Any], names: str) -> None:
    """An added parameter counts as a change: it may be an option that our kernels would ignore."""
    found = " ".join(name for name in inspect.signature(function).parameters if name != "self")
    if found != names:
        raise HookChangedError(f"{function.__qualname__} takes ({found}), not ({names})")


def require_attributes(owner: Any, names: str) -> None:
    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        raise HookChangedError(f"{owner.__name__} has no {', '.join(missing)}")


def require_instance_attributes(kind: Any, names: str) -> None:
    """Read from the constructor's code, since no layer can be built before the engine has its configuration."""
    mentioned = inspect.unwrap(kind.__init__).__code__.co_names
    if missing := [name for name in names.split() if name not in mentioned]:
        raise HookChangedError(f"{kind.__name__} no longer sets {', '.join(missing)}")


def require_concrete(ours: Any) -> None:
    if missing := ours.__abstractmethods__:
        raise HookChangedError(f"{ours.__name__} also needs {', '.join(sorted(missing))}")


def replace(owner: Any, name: str, value: Any) -> None:
    """For what vLLM offers no registry. All such changes go through here, so that a test can undo them."""
    setattr(owner, name, value)


def signature_of(op: Any) -> str:
    """An op's schema without its name."""
    return "(" + str(op.default._schema).partition("(")[2]
