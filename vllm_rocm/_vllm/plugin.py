"""The `vllm.general_plugins` entry point.

vLLM also runs it in processes that later fork, where the GPU must stay untouched. So `register` only imports and checks
the hooks; what depends on the cards waits until the process starts the GPU for reasons of its own.

Each family is a module with `prepare()`, which raises if a hook has changed, and `take_over(policy)`, which returns a
few words for the log, or None if it left everything to vLLM.
"""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from vllm_rocm._runtime import cards
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import policy
from vllm_rocm._vllm.hooks import KNOWN_VERSION, logger
from vllm_rocm._vllm.policy import FAMILIES, VARIABLE, Request

_taken: list[str] = []


@functools.cache
def register() -> None:
    with _skipping_on_error("its plugin"):
        _register()


def _register() -> None:
    from vllm.platforms import current_platform

    _declare_variables()
    request = policy.read_request()
    if request.unknown:
        choices = f"off, all, or a list of {', '.join(FAMILIES)}"
        logger.warning("vllm_rocm ignores %s in %s; expected %s.", ", ".join(request.unknown), VARIABLE, choices)
    if not request.families:
        return _report(f"{VARIABLE}={os.environ[VARIABLE]}")
    if not current_platform.is_rocm():
        return _report("this vLLM does not run on ROCm")

    ready = {}
    for family in request.families:
        with _skipping_on_error(family):
            module = importlib.import_module(f"vllm_rocm._vllm.{'raw_ops' if family == 'ops' else family}")
            module.prepare()
            ready[family] = module
    if cards.simulation.card:
        return _take_over(request, ready)
    torch.cuda._lazy_call(lambda: _take_over(request, ready))


def _take_over(request: Request, ready: dict[str, ModuleType]) -> None:
    """torch may call this with its start-up lock held, which an import of vLLM's modules could wait for forever."""
    with _skipping_on_error("its plugin"):
        try:
            decided = policy.decide(request, policy.visible_cards())
        except UnsupportedError as error:
            return _report(str(error))
        for family, module in ready.items():
            with _skipping_on_error(family):
                if words := module.take_over(decided):
                    _taken.append(words)
        _report(decided.reason)


def _declare_variables() -> None:
    """vLLM warns of, or refuses, a VLLM_* variable that it doesn't list. It also keys its compiled graphs by the list.

    The key is what was taken over, and not the variable's text, because `tune` changes the graphs too.
    """
    from vllm import envs

    envs.environment_variables[VARIABLE] = lambda: ", ".join(_taken)
    for name in ("VLLM_ROCM_TUNING", "VLLM_ROCM_SIMULATE", "VLLM_ROCM_TARGET", "VLLM_ROCM_WERROR"):
        envs.environment_variables.setdefault(name, functools.partial(os.getenv, name))


def _report(reason: str) -> None:
    logger.info("vllm_rocm took over %s: %s.", ", ".join(_taken) or "nothing", reason)


@contextmanager
def _skipping_on_error(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Any exception from a plugin stops the server.
        cause = f"{type(error).__name__}: {error}"
        logger.warning("vllm_rocm skips %s, which was written for vLLM %s. %s", part, KNOWN_VERSION, cause)
