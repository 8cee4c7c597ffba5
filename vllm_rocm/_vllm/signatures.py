"""Parameters and fields that a later vLLM adds.

At its default, such a parameter asks for what vLLM did before it existed, so our kernels still serve the call.
Any other value is an option that they would ignore, so the call or the layer goes to vLLM.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from vllm_rocm._vllm import hooks, report
from vllm_rocm._vllm.hooks import HookChangedError

Function = Callable[..., Any]

_REQUIRED = inspect.Parameter.empty
_NEW_OPTION = "vllm_rocm_new_option"


class Signature:
    """One of vLLM's functions, and which of its parameters are new to us."""

    def __init__(self, theirs: Any, known: Iterable[str]) -> None:
        self.known = {*known, "self", "cls"}
        self.defaults = _defaults(theirs)
        self.name = getattr(theirs, "__qualname__", None) or str(theirs)
        self.added = {name: default for name, default in self.defaults.items() if name not in self.known}
        if required := [name for name, default in self.added.items() if default is _REQUIRED and name[0] != "*"]:
            raise HookChangedError(f"{self.name} now requires {', '.join(required)}")

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. torch.compile traces this, so it is plainer than `inspect.Signature.bind`."""
        return dict(zip(self.defaults, args, strict=False)) | kwargs

    def why_not(self, arguments: dict[str, Any]) -> str | None:
        for name, value in arguments.items():
            # A known `**kwargs` is passed on, to a function whose own signature is watched.
            is_known = name in self.known or (name not in self.defaults and "**" in self.known)
            if not is_known and not _is_default(value, self.added.get(name, _REQUIRED)):
                return _reason(self.name, name)
        return None


def adapted(feature: str, ours: Function, theirs: Any, fallback: Function) -> Function:
    """`ours`, taking the parameters of `theirs`. A call that sets one which `ours` lacks goes to `fallback`."""
    wanted = _defaults(ours)
    found = _defaults(theirs)
    if (first := next(iter(found), None)) in ("self", "cls"):
        wanted = dict(zip([first, *list(wanted)[1:]], wanted.values(), strict=True))
    if list(wanted.items()) == list(found.items()):
        return ours
    signature = Signature(theirs, wanted)
    if missing := [name for name in wanted if name not in found]:
        raise HookChangedError(f"{signature.name} no longer takes {', '.join(missing)}")

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(args, kwargs)
        if report.leaves_call(feature, signature.why_not(arguments)):
            return fallback(*args, **kwargs)
        return ours(*[arguments.get(name, found[name]) for name in wanted])

    vars(call)["ours"] = ours
    return call


def is_adapted(function: Function) -> bool:
    """Whether a call may go to the fallback."""
    return hasattr(function, "ours")


def adapt_overrides(feature: str, ours: type, *theirs: type, **fallbacks: Function) -> None:
    """Adapts each method of `ours` that overrides one of vLLM's. Its fallback is vLLM's method, unless one is named.

    `theirs` is the base class, and then any others whose place `ours` takes. Those may take more than the base does.
    """
    names = {name for base in ours.__mro__ if base.__module__.startswith("vllm_rocm.") for name in vars(base)}
    for name in sorted(names):
        method = inspect.getattr_static(ours, name)
        function = getattr(method, "__func__", method)
        function = getattr(function, "ours", function)
        if not inspect.isfunction(function) or name.startswith("__") or not hasattr(theirs[0], name):
            continue
        if "**" in _defaults(function):  # It takes anything.
            continue
        statics = (inspect.getattr_static(kind, name) for kind in theirs if hasattr(kind, name))
        originals = [getattr(static, "__func__", static) for static in statics]
        new = adapted(feature, function, widest(originals), fallbacks.get(name, originals[0]))
        hooks.replace(ours, name, type(method)(new) if isinstance(method, classmethod | staticmethod) else new)


def widest(functions: Iterable[Function]) -> Function:
    """The first of those with the most named parameters."""
    return max(functions, key=lambda function: len(_defaults(function).keys() - {"*", "**"}))


def watch_constructor(kind: Any, known: str) -> None:
    """Lets `new_option` tell which instances were built with a parameter that is not among the `known` ones."""
    build = kind.__init__
    signature = Signature(build, known.split())
    if not signature.added:
        return

    @functools.wraps(build)
    def note_and_build(*args: Any, **kwargs: Any) -> None:
        if reason := signature.why_not(signature.bind(args, kwargs)):
            vars(args[0])[_NEW_OPTION] = reason
        build(*args, **kwargs)

    hooks.replace(kind, "__init__", note_and_build)


def new_option(instance: object) -> str | None:
    """Why an instance of a watched class must be left to vLLM."""
    return vars(instance).get(_NEW_OPTION)


def new_field(record: Any, known: str) -> str | None:
    """Why a dataclass or a named tuple must be left to vLLM: a field beyond the `known` ones is set."""
    kind: Any = type(record)
    for name, default in _added_fields(kind, known):
        if not _is_default(getattr(record, name), default):
            return _reason(kind.__name__, name)
    return None


@functools.cache
def _added_fields(kind: Any, known: str) -> list[tuple[str, Any]]:
    if dataclasses.is_dataclass(kind):
        defaults = {
            field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            for field in dataclasses.fields(kind)
        }
    else:
        defaults = dict.fromkeys(kind._fields, _REQUIRED) | kind._field_defaults
    return [(name, default) for name, default in defaults.items() if name not in known.split()]


def _defaults(function: Any) -> dict[str, Any]:
    """By the parameter's name, for a function or one of torch's ops. The variadic ones are named "*" and "**"."""
    if hasattr(function, "_schema"):
        arguments = function._schema.arguments
        return {each.name: each.default_value if each.has_default_value() else _REQUIRED for each in arguments}
    stars: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {stars.get(each.kind, each.name): each.default for each in inspect.signature(function).parameters.values()}


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, int | float) and isinstance(default, int | float):
        return bool(value == default)  # Under torch.compile the comparison may be symbolic.
    # A tensor's `==` gives no bool.
    return value is default or (type(value) is type(default) and (value == default) is True)


def _reason(owner: str, name: str) -> str:
    return f"{owner} gets `{name}`, which is new since vLLM {hooks.KNOWN_VERSION}"
