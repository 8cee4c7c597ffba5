"""The ops. Each module here that defines one registers it, and `OPS` then lists them all."""

import importlib
import pkgutil

from vllm_rocm._ops.core.definition import OPS

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["OPS"]
