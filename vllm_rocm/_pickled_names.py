"""A pickle names the module of each class in it, so the modules that a released pickle can name stay importable."""

import importlib
import sys

from vllm_rocm._weights.int4 import Int4Weight

_MOVED = {
    "_attention": "_ops.attention",
    "_int4": "_weights",
    "_int4.weight": "_weights.int4",
    "_models": "_transformers",
    "_models.attention": "_transformers.released_pickles",
    "_models.linears": "_transformers.linears",
    "_models.norms": "_transformers.released_pickles",
    "_tracing": "_runtime.trace",
}

for _released, _current in _MOVED.items():
    sys.modules[f"vllm_rocm.{_released}"] = importlib.import_module(f"vllm_rocm.{_current}")

# torch.serialization.safe_globals matches a class by this name, so it must be the one that stored files hold.
Int4Weight.__module__ = "vllm_rocm._int4.weight"
