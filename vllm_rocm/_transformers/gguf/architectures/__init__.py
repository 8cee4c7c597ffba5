"""The architectures that we load. Each file here lists its own in `ARCHITECTURES`, by the name that a file gives."""

import importlib
import pkgutil

from vllm_rocm._transformers.gguf.usual import Architecture

ARCHITECTURES: dict[str, Architecture] = {}

for _module in pkgutil.iter_modules(__path__):
    ARCHITECTURES |= importlib.import_module(f"{__name__}.{_module.name}").ARCHITECTURES
