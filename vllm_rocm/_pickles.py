"""Keeps pickles independent of the modules in which our classes live.

A pickle of any of our objects names only `restore`, so this module and that function must keep their names.
A public function is pickled by its public name.
"""

import copyreg
import importlib.abc
import importlib.machinery
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch

Kind = TypeVar("Kind", bound=type)

# Each name that pickles hold, and where its class is now. A name must stay when its class is renamed.
_PLACES = {
    "Route": "_runtime.trace:Route",
    "AttentionPlan": "_ops.attention.paged:AttentionPlan",
    "Int4Weight": "_weights.int4:Int4Weight",
    "Fp8Weight": "_weights.fp8:Fp8Weight",
    "Mxfp4Weight": "_weights.mxfp4:Mxfp4Weight",
    "BlockWeight": "_weights.block.weight:BlockWeight",
    "GateAndUp": "_weights.block.pair:GateAndUp",
    "HostTable": "_weights.host.table:HostTable",
    "HostEmbedding": "_transformers.layers.host_tables:HostEmbedding",
    "AcceleratedLinear": "_transformers.layers.linears:AcceleratedLinear",
    "QuantizedLinear": "_transformers.layers.linears:QuantizedLinear",
    "QuantizedEmbedding": "_transformers.layers.embeddings:QuantizedEmbedding",
    "QuantizedScaledEmbedding": "_transformers.layers.embeddings:QuantizedScaledEmbedding",
    "PlainNorm": "_transformers.layers.norms:PlainNorm",
    "OffsetNorm": "_transformers.layers.norms:OffsetNorm",
    "SiluGatedNorm": "_transformers.layers.norms:SiluGatedNorm",
    "SigmoidGatedNorm": "_transformers.layers.norms:SigmoidGatedNorm",
    "AcceleratedExperts": "_transformers.layers.experts:AcceleratedExperts",
    "ExpertActivation": "_transformers.layers.expert_gates:ExpertActivation",
    "AcceleratedDeltaNet": "_transformers.layers.deltanet:AcceleratedDeltaNet",
    "AttentionBinding": "_transformers.attention.interface:AttentionBinding",
    "CallSite": "_transformers.attention.previous:CallSite",
    "EagerFormula": "_transformers.attention.previous:EagerFormula",
    "AcceleratedModel": "_transformers.model:AcceleratedModel",
    "DecodingModel": "_transformers.model:DecodingModel",
    "GgufModel": "_transformers.model:GgufModel",
}


def _functions(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# What the pickles of 0.1.0 and 0.2.0 name, by module.
_OLD_NAMES = {
    "_attention": {
        "AttentionPlan": _PLACES["AttentionPlan"],
        **_functions("paged_attention", "plan_attention", "write_kv_cache"),
    },
    "_cards": _functions("simulate"),
    "_int4.linear": _functions("int4_linear"),
    "_int4.weight": {"Int4Weight": _PLACES["Int4Weight"]},
    "_linear": _functions("linear"),
    "_norms": _functions("fused_add_rms_norm", "gated_rms_norm", "rms_norm"),
    "_routing": _functions("select_kernel"),
    "_tracing": {"Route": _PLACES["Route"], **_functions("trace")},
    "_models.accelerate": _functions("accelerate"),
    "_models.checkpoints": _functions("load_quantized"),
    "_models.attention": {
        "_blank": "_transformers.old_pickles:blank_attention",
        "_begin_pass": "_transformers.old_pickles:accelerate_at_first_call",
    },
    "_models.linears": {"AcceleratedLinear": _PLACES["AcceleratedLinear"], "Int4Linear": _PLACES["QuantizedLinear"]},
    "_models.norms": {
        "_blank": "_transformers.old_pickles:blank_norm",
        "_PlainNorm": _PLACES["PlainNorm"],
        "_GatedNorm": _PLACES["SiluGatedNorm"],
    },
    "_ops.attention": {"AttentionPlan": _PLACES["AttentionPlan"], **_functions("paged_attention", "plan_attention")},
    "_ops.causal_conv": _functions("causal_conv1d"),
    "_ops.delta_rule": _functions("gated_delta_rule"),
    "_ops.dense": _functions("linear", "select_kernel"),
    "_ops.int4": _functions("int4_linear"),
    "_ops.kv_cache": _functions("write_kv_cache"),
    "_ops.moe": _functions("moe"),
    "_ops.routing": _functions("select_experts"),
    "_transformers.accelerate": _functions("accelerate"),
    "_transformers.checkpoints": _functions("load_quantized"),
    "_transformers.attention": {"Binding": _PLACES["AttentionBinding"]},
    "_transformers.classes": {"blank": "_transformers.old_pickles:blank_module"},
    "_transformers.deltanet": {"AcceleratedDeltaNet": _PLACES["AcceleratedDeltaNet"]},
    "_transformers.expert_gates": {"Gate": _PLACES["ExpertActivation"]},
    "_transformers.experts": {"AcceleratedExperts": _PLACES["AcceleratedExperts"]},
    "_transformers.linears": {
        "AcceleratedLinear": _PLACES["AcceleratedLinear"],
        "QuantizedLinear": _PLACES["QuantizedLinear"],
        "Int4Linear": _PLACES["QuantizedLinear"],
    },
    "_transformers.models": {name: _PLACES[name] for name in ("AcceleratedModel", "DecodingModel")},
    "_transformers.norms": {name: _PLACES[name] for name in _PLACES if name.endswith("Norm")},
    "_transformers.previous_attention": {name: _PLACES[name] for name in ("CallSite", "EagerFormula")},
    # 0.2.0 pickled this hook again, if the model was from 0.1.0 and had not run since.
    "_transformers.released_pickles": {"_begin_pass": "_transformers.old_pickles:accelerate_at_first_call"},
}

_names: dict[type, str] = {}


def restore(name: str, original: type | None, *arguments: Any) -> Any:
    """Makes a blank object, whose state pickle then sets. `original` is the class that ours goes in front of."""
    if name not in _PLACES:
        raise ValueError(f"this pickle holds a {name}, which this release does not know; upgrade vllm_rocm")
    kind = _resolve(_PLACES[name])
    if original is not None:
        kind = kind._over(original)
    return kind.__new__(kind, *arguments)


def pickled_as(name: str) -> Callable[[Kind], Kind]:
    """Decorates a class of `_PLACES`. A subclass of it is still pickled by its own module and name."""

    def register(kind: Kind) -> Kind:
        _names[kind] = name
        copyreg.pickle(kind, _reduce)
        return kind

    return register


def name_of(kind: type) -> str:
    return _names[kind]


def _reduce(value: Any) -> Any:
    usual: Any = object.__reduce_ex__(value, 2)
    _, (kind, *arguments), *state = usual
    return restore, (_names[kind], None, *arguments), *state


def _resolve(place: str) -> Any:
    return pkgutil.resolve_name(f"vllm_rocm.{place}")


def old_names_in(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module that an old pickle names."""

    def find(name: str) -> Any:
        place = _OLD_NAMES.get(module.removeprefix("vllm_rocm."), {}).get(name)
        if place is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _resolve(place)

    return find


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """pickle imports the module that it names. This makes one that is gone, when no other finder has it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if any(f"vllm_rocm.{old}.".startswith(f"{name}.") for old in _OLD_NAMES):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = old_names_in(module.__name__)


sys.meta_path.append(_OldModules())

# With `weights_only`, torch still fills in an object only if the caller has allowed its class.
torch.serialization.add_safe_globals([restore])
