"""Notices a change that a processor, a criterion or a streamer makes to the model in the middle of a call."""

import itertools
import operator
import sys
from typing import Any

from torch import nn
from transformers import PrefixConstrainedLogitsProcessor

from vllm_rocm._transformers.classes import is_stock, methods_of

_MODULE_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


def runs_users_code(callback: Any) -> bool:
    """For a processor, a criterion or a streamer."""
    if not type(callback).__module__.startswith(("transformers.", "vllm_rocm.")):
        return True
    holds_a_function = isinstance(callback, PrefixConstrainedLogitsProcessor)
    methods = list(methods_of(type(callback), object))
    is_patched = any(method.__name__ in vars(callback) or not is_stock(method) for method in methods)
    return holds_a_function or is_patched


class Snapshot:
    """Every object that a model's code can reach by one name. Comparing them takes far less than an inspection."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        classes = {owner for module in modules for owner in type(module).__mro__}
        files = {sys.modules[owner.__module__] for owner in classes if owner.__module__ in sys.modules}
        configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}.values()
        self._tables: list[Any] = [vars(each) for each in (*modules, *classes, *files, *configs, nn.functional)]
        self._tables += (vars(module)[name] for module in modules for name in _MODULE_TABLES)
        self._tables += (value for config in configs for value in vars(config).values() if isinstance(value, dict))
        self._tables += nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        self._tensors = [*model.parameters(), *model.buffers()]
        self._objects = self._present_objects()
        self._versions = self._present_versions()

    def is_current(self) -> bool:
        objects = self._present_objects()
        has_same_objects = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return has_same_objects and self._present_versions() == self._versions

    def _present_objects(self) -> list[Any]:
        return list(itertools.chain.from_iterable(table.values() for table in self._tables))

    def _present_versions(self) -> list[tuple[int, int]]:
        """A few tensors, such as RoPE's frequencies, are read once and not at each step."""
        return [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in self._tensors]
