"""The ways in which checkpoints store quantized weights.

Each is one file, with its settings, the tensors that are its own, and its saving if we write it. `layouts.py` has the
tensors that several share.
"""

import dataclasses
import importlib
import pkgutil

from vllm_rocm._transformers.checkpoint.methods.schemes import READERS, Scheme
from vllm_rocm._transformers.checkpoint.methods.settings import Settings
from vllm_rocm._transformers.checkpoint.methods.writers import is_ours

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def scheme_of(entries: object) -> Scheme:
    settings = Settings("quantization_config", entries)
    method = settings.required_choice("quant_method", *sorted(READERS))
    settings.choice("method", method)
    return dataclasses.replace(READERS[method](settings), is_ours=is_ours(settings.entries))
