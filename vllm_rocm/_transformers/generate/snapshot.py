"""Notices a change to a model: since its last call, or by a processor, a criterion or a streamer during one."""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PrefixConstrainedLogitsProcessor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vllm_rocm import _plan
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.write_watch import WriteWatch, can_watch
from vllm_rocm._transformers.layers.stock_code import is_stock, methods_of
from vllm_rocm._transformers.settings import KEPT_BY_GENERATE

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_PER_CALL = {*KEPT_BY_GENERATE, "rope_deltas"}  # `generate` itself sets these attributes.
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")


def runs_users_code(callback: Any) -> bool:
    """For a processor, a criterion or a streamer."""
    if not type(callback).__module__.startswith(("transformers.", "vllm_rocm.")):
        return True
    holds_a_function = isinstance(callback, PrefixConstrainedLogitsProcessor)
    methods = list(methods_of(type(callback), object))
    is_patched = any(method.__name__ in vars(callback) or not is_stock(method) for method in methods)
    return holds_a_function or is_patched


class BufferWatch:
    """Notices any write to a module's buffers, and any that is replaced."""

    def __init__(self, module: nn.Module) -> None:
        self._table = module._buffers
        self._buffers = list(self._table.values())
        self._watches = [(buffer, WriteWatch(buffer)) for buffer in self._buffers if can_watch(buffer)]

    def is_current(self) -> bool:
        now = list(self._table.values())
        is_same = len(now) == len(self._buffers) and all(map(operator.is_, now, self._buffers))
        return is_same and not any(watch.has_seen_a_write(buffer) for buffer, watch in self._watches)


class Snapshot:
    """Every object that a model's code can reach by one name. Comparing them takes far less than an inspection.

    It holds no reference to the model itself, which can so keep it without a cycle.
    """

    def __init__(self, model: nn.Module, read_ahead: Sequence[Tensor], rotary: nn.Module) -> None:
        """The passes use values that were computed from `read_ahead`, so any write to those tensors must show.

        The buffers of `rotary` are left out. Each call reads them afresh, and LongRoPE replaces them.
        """
        self._read_ahead = list(filter(can_watch, read_ahead))
        self.sees_every_write = len(self._read_ahead) == len(read_ahead)
        modules = list(model.modules())
        self._modules = modules[1:]
        self._changing = [module for module in self._modules if not _PER_CALL.isdisjoint(vars(module))]
        tables: list[Any] = [vars(module) for module in self._modules if module not in self._changing]
        tables += (vars(module)[name] for module in modules for name in _MODULE_TABLES)
        tables += (table for module in modules for table in torch_internals.hook_tables(module))
        tables += torch_internals.global_hook_tables()
        self._classes = list({owner for kind in set(map(type, modules)) for owner in kind.__mro__})
        tables += _code_tables(self._classes)
        configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}.values()
        tables += (table for config in configs for table in _nested(vars(config)))
        self._tables: list[object] = [table for table in tables if table is not rotary._buffers]
        self._entries = _plan.entries_of(self._tables)
        self._others = self._present_others(model)
        tensors = [*model.parameters(), *(each for m in modules if m is not rotary for each in m.buffers(False))]
        self._tensors = [tensor for tensor in tensors if tensor.numel()]
        # A pass reads a weight's present values. Only an order of columns was compared with others beforehand.
        self._orders = [each for each in self._tensors if each.dtype == torch.int32]
        self._numbers = self._present_numbers()
        self._watches = list(map(WriteWatch, self._read_ahead))

    def is_current(self, model: nn.Module) -> bool:
        if any(map(WriteWatch.has_seen_a_write, self._watches, self._read_ahead)):
            return False
        if not _plan.have_entries(self._tables, self._entries) or self._present_numbers() != self._numbers:
            return False
        self._watches = list(map(WriteWatch, self._read_ahead))  # Asking for an address counts as a write.
        others = self._present_others(model)
        return len(others) == len(self._others) and all(map(operator.is_, others, self._others))

    def _present_others(self, model: nn.Module) -> list[Any]:
        """What is in no table that can be watched whole."""
        attributes = (item for module in (model, *self._changing) for item in vars(module).items())
        others = [value for name, value in attributes if name not in _PER_CALL]
        others += type(model), *map(type, self._modules)
        others += itertools.chain.from_iterable(vars(each).values() for each in self._classes)
        return others

    def _present_numbers(self) -> list[Any]:
        layouts = (map(read, self._tensors) for read in (Tensor.data_ptr, Tensor.stride, _SHAPE_AND_DTYPE))
        return list(itertools.chain(map(torch_internals.version_of, self._orders), *layouts))


def _code_tables(classes: Iterable[type]) -> list[Any]:
    """The files of these classes, and transformers' registries of functions."""
    # A script's own globals change all the time, and none of ours or transformers' code reads them.
    names = {owner.__module__ for owner in classes} - {"builtins", "__main__"}
    files = [sys.modules[name] for name in names if name in sys.modules]
    tables: list[Any] = [vars(each) for each in (*files, nn.functional)]
    for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS, ALL_EXPERTS_FUNCTIONS):
        tables += registry._global_mapping, registry._local_mapping
    return tables


def _nested(table: Any) -> Iterator[Any]:
    yield table
    for value in table.values() if isinstance(table, dict) else table:
        if isinstance(value, dict | list):
            yield from _nested(value)
