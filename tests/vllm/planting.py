"""Changes vLLM's objects as a later release might. Each new parameter is a `gain`, which is 1 by default."""

import dataclasses
import functools
import inspect
import sys

from vllm.model_executor.kernels.linear.base import LinearKernel


class Release:
    def __init__(self, monkeypatch):
        self.patch = monkeypatch
        self.gain = 1.0  # What vLLM's callers pass.

    def add_parameter(self, owner, name, scale=lambda result, gain: result.mul_(gain), body=None):
        """`body` stands in for a function that needs a GPU."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def changed(*args, gain=1.0, **kwargs):
            return scale((body or function)(*args, **kwargs), gain)

        parameters = list(inspect.signature(function).parameters.values())
        place = len(parameters) - (parameters[-1].kind is inspect.Parameter.VAR_KEYWORD)
        parameters.insert(place, inspect.Parameter("gain", inspect.Parameter.KEYWORD_ONLY, default=1.0))
        changed.__signature__ = inspect.Signature(parameters)
        self.patch.setattr(owner, name, changed)

    def passing_gain(self, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            return function(*args, **{"gain": self.gain} | kwargs)

        return call

    def pass_to_method(self, kind, name):
        """Whoever calls this method on an instance, of a subclass too, now passes the gain."""

        def look_up(instance, wanted):
            found = object.__getattribute__(instance, wanted)
            return self.passing_gain(found) if wanted == name else found

        self.patch.setattr(kind, "__getattribute__", look_up, raising=False)

    def pass_to_kernels(self):
        """Whoever builds a linear kernel now passes the gain."""

        def build(kind, *args, **kwargs):
            gain = {"gain": self.gain} if issubclass(kind, LinearKernel) else {}
            return type.__call__(kind, *args, **gain | kwargs)

        self.patch.setattr(type(LinearKernel), "__call__", build, raising=False)

    def add_field(self, kind):
        """To a dataclass, wherever vLLM has imported it."""
        changed = dataclasses.make_dataclass(kind.__name__, [("gain", float, 1.0)], bases=(kind,))
        changed.__init__ = self.passing_gain(changed.__init__)
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm.") and vars(module).get(kind.__name__) is kind:
                self.patch.setattr(module, kind.__name__, changed)

    def wrap(self, owner, name, change):
        """`change` gets the function, and then the call's arguments."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def changed(*args, **kwargs):
            return change(function, *args, **kwargs)

        self.patch.setattr(owner, name, changed)
