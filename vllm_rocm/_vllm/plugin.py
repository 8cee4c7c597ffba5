"""The `vllm.general_plugins` entry point.

vLLM also runs it in processes that later fork, where the GPU must stay untouched. So `register` only imports and checks
the hooks; what depends on the cards waits until the process starts the GPU for reasons of its own.

Each feature is a module with three functions:

    prepare()           raises if a hook has changed
    take_over(policy)   installs the hooks, through which each layer is decided as vLLM builds it
    runs(layer, dtype)  says whether a layer of the finished model is ours

A feature's first layer of each kind waits for the check in `self_check`.
"""

import functools
import importlib
import inspect
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import nn

from vllm_rocm._runtime import cards, torch_internals
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import hooks, policy, raw_ops, report, self_check
from vllm_rocm._vllm.policy import FEATURES, FLASH_NEXT, VARIABLE, Policy, Request

# These wait for a model. Their imports may start the GPU, and `ops` can't be undone, so it is checked first.
_LATE = ("ops", "gguf", "experts", "routing", "latent", "deltanet", *FLASH_NEXT)


@dataclass
class _State:
    reason: str = "no GPU was started"
    policy: Policy | None = None
    waiting: list[str] = field(default_factory=list)
    features: dict[str, ModuleType] = field(default_factory=dict)
    our_layers: list[str] = field(default_factory=list)


_state = _State()


@functools.cache
def register() -> None:
    with report.skipping_on_error("its plugin"):
        _declare_variables()
        _watch_loaders()
        _register()
        return
    report.flush()  # No loader may ever do it.


def _register() -> None:
    from vllm import envs
    from vllm.platforms import current_platform

    request = policy.read_request()
    if request.unknown:
        choices = f"off, all, or a list of {', '.join(FEATURES)}"
        report.warn(f"vllm_rocm ignores {', '.join(request.unknown)} in {VARIABLE}; expected {choices}.")
    if not request.features:
        _state.reason = f"{VARIABLE}={os.environ[VARIABLE]}"
        return
    if not current_platform.is_rocm():
        _state.reason = "this vLLM does not run on ROCm"
        return
    importlib.import_module("vllm_rocm._vllm.capability").disown_blackwell()

    early = _prepared([feature for feature in request.features if feature not in _LATE])
    if envs.VLLM_BATCH_INVARIANT:  # The names that `prepare` registers still resolve.
        _state.reason = "VLLM_BATCH_INVARIANT is set"
        return
    _state.waiting = [feature for feature in request.features if feature in _LATE]
    if cards.simulation.card:
        _decide(request, early)
        _take_over_late()
    else:
        torch_internals.call_once_the_gpu_starts(lambda: _decide(request, early))


def _prepared(features: Sequence[str]) -> dict[str, ModuleType]:
    ready = {}
    for feature in features:
        with report.skipping_on_error(feature):
            module = policy.module_of(feature)
            module.prepare()
            ready[feature] = module
    return ready


def _decide(request: Request, ready: dict[str, ModuleType]) -> None:
    """torch may call this with its start-up lock held, which an import of vLLM's modules could wait for forever."""
    with report.skipping_on_error("its plugin"):
        try:
            _state.policy = policy.decide(request, policy.visible_cards())
        except UnsupportedError as error:
            _state.reason = str(error)
            return
        _state.reason = _state.policy.reason
        _take_over(ready)


def _take_over(ready: dict[str, ModuleType]) -> None:
    for feature, module in ready.items():
        with report.skipping_on_error(feature):
            module.take_over(_state.policy)
            _state.features[feature] = module


def _take_over_late(architecture: str = "") -> None:
    """Flash-Next's features import its model, which takes seconds. Other models are spared that, and its errors."""
    if _state.policy:
        due = [feature for feature in _state.waiting if feature not in FLASH_NEXT or architecture.startswith("Qwen4")]
        _take_over(_prepared(due))
        _state.waiting = [feature for feature in _state.waiting if feature not in due]


def _watch_loaders() -> None:
    """vLLM has no hook around the building of a model, and every one is built by a loader's `load_model`."""
    from vllm.model_executor.model_loader import BaseModelLoader

    def watch(loader: Any) -> None:
        if "load_model" in vars(loader):
            hooks.replace(loader, "load_model", _watched(loader.load_model))

    for loader in (BaseModelLoader, *BaseModelLoader.__subclasses__()):
        watch(loader)
    # Another plugin may define its loader after this one has run.
    hooks.replace(BaseModelLoader, "__init_subclass__", classmethod(watch))


def _watched(load_model: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    @functools.wraps(load_model)
    def load(*args: Any, **kwargs: Any) -> nn.Module:
        arguments: dict[str, Any] = {}
        architecture = ""
        with report.skipping_on_error("its plugin"):
            arguments = inspect.signature(load_model).bind(*args, **kwargs).arguments
            self_check.engine.config = weakref.ref(arguments["vllm_config"])
            architecture = arguments["vllm_config"].model_config.architecture or ""
        _take_over_late(architecture)
        try:
            model = load_model(*args, **kwargs)
            with report.skipping_on_error("its report"):
                _report(model, arguments["model_config"].dtype)
            return model
        finally:
            report.flush()

    return load


def _report(model: nn.Module, dtype: torch.dtype) -> None:
    taken = []
    for feature in sorted(_state.features, key=FEATURES.index):
        with report.skipping_on_error(f"its report of {feature}"):
            names = [name for name, layer in model.named_modules() if _state.features[feature].runs(layer, dtype)]
            _state.our_layers += (f"{feature} {name}" for name in names)
            if names:
                taken.append(f"{feature} ({len(names)} layer{'s' * (len(names) > 1)})")
    if raw_ops.published:
        taken.append(f"ops ({' '.join(raw_ops.published)})")
    report.inform(f"vllm_rocm took over {', '.join(taken) or 'nothing'}: {_state.reason}.")


def _declare_variables() -> None:
    """vLLM warns of, or refuses, a VLLM_* variable that it doesn't list. It also keys its compiled graphs by the list.

    The key is the layers that are ours, and not the variable's text, because `tune` and the checks change them too.
    """
    from vllm import envs

    envs.environment_variables[VARIABLE] = lambda: ", ".join(_state.our_layers)
    for name in ("VLLM_ROCM_TUNING", "VLLM_ROCM_SIMULATE", "VLLM_ROCM_TARGET", "VLLM_ROCM_WERROR"):
        envs.environment_variables.setdefault(name, functools.partial(os.getenv, name))
