"""The model families that the fused decoder knows. Each file here lists its own in `FAMILIES`, by `model_type`."""

import importlib
import pkgutil

from vllm_rocm._transformers.generate.describe.model import Family

FAMILIES: dict[str, Family] = {}

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if not _module.ispkg:
        FAMILIES |= importlib.import_module(_module.name).FAMILIES
