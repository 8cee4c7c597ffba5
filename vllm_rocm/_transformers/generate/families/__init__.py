"""The model families that the fused decoder knows. Each file here lists its own in `FAMILIES`, by `model_type`."""

import importlib
import pkgutil

from vllm_rocm._transformers.generate.describe.model import Family

FAMILIES: dict[str, Family] = {}

for _module in pkgutil.iter_modules(__path__):
    FAMILIES |= importlib.import_module(f"{__name__}.{_module.name}").FAMILIES
