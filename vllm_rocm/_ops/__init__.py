"""The ops. Each module here that defines one registers it, and `OPS` then lists them all."""

import importlib
import pkgutil

from vllm_rocm._ops.definition import OPS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPS"]
