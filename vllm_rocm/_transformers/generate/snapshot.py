"""Notices a change that a processor, a criterion or a streamer makes to the model in the middle of a call."""

import itertools
import operator
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PrefixConstrainedLogitsProcessor

from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.write_watch import WriteWatch, can_watch
from vllm_rocm._transformers.layers.stock_code import is_stock, methods_of

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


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

    def __init__(self, model: nn.Module, read_ahead: Iterable[Tensor]) -> None:
        """The steps use values that were computed from `read_ahead`, so any write to those tensors must show."""
        self._read_ahead = list(filter(can_watch, read_ahead))
        modules = list(model.modules())
        classes = {owner for module in modules for owner in type(module).__mro__}
        files = {sys.modules[owner.__module__] for owner in classes if owner.__module__ in sys.modules}
        configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}.values()
        tables: list[Any] = [vars(each) for each in (*modules, *classes, *files, *configs, nn.functional)]
        tables += (vars(module)[name] for module in modules for name in _MODULE_TABLES)
        tables += (value for config in configs for value in vars(config).values() if isinstance(value, dict))
        tables += (table for module in modules for table in torch_internals.hook_tables(module))
        tables += torch_internals.global_hook_tables()
        # The comparison runs at every token, so it is made of loops that Python runs in C.
        self._empty_tables = [table for table in tables if not table]
        self._views = [table.values() for table in tables if table]
        self._objects = self._present_objects()
        self._tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.numel()]
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._numbers = self._present_numbers()
        self._watches = list(map(WriteWatch, self._read_ahead))

    def is_current(self) -> bool:
        if any(map(WriteWatch.has_seen_a_write, self._watches, self._read_ahead)):
            return False
        if any(self._empty_tables) or self._present_numbers() != self._numbers:
            return False
        self._watches = list(map(WriteWatch, self._read_ahead))  # Asking for an address counts as a write.
        try:
            # A list passes over identical entries far faster than any loop, and asks only the others if they are equal.
            return self._present_objects() == self._objects
        except (RuntimeError, ValueError):  # An entry was replaced, and a tensor or an array has no single answer.
            return False

    def _present_objects(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._views))

    def _present_numbers(self) -> list[int]:
        versions = map(operator.attrgetter(torch_internals.VERSION_ATTRIBUTE), self._versioned)
        return [*map(Tensor.data_ptr, self._tensors), *versions]
