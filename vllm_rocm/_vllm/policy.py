"""What the user asked for, and where our kernels replace vLLM's."""

import importlib
import os
from dataclasses import dataclass
from types import ModuleType

import torch

from vllm_rocm._runtime import tuning
from vllm_rocm._runtime.cards import Card, gpu, simulation
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import report

VARIABLE = "VLLM_ROCM_PLUGIN"
# What the plugin can take over, under the names that users give, each with its module.
_MODULES = {
    "linear": "linear.dense",
    "ops": "raw_ops",
    "norms": "norms",
    "int4": "linear.int4",
    "fp8": "linear.fp8",
    "mxfp4": "linear.mxfp4",
    "integers": "linear.integers",
    "nvfp4": "linear.nvfp4",
    "gguf": "gguf.config",
    "experts": "moe.experts",
    "routing": "moe.routing",
    "attention": "attention.paged",
    "latent": "attention.latent",
    "deltanet": "attention.deltanet",
    "hyper": "flash_next.hyper",
    "sparse": "flash_next.sparse",
    "ngrams": "flash_next.ngrams",
    "moe_block": "flash_next.moe_block",
}
FEATURES = tuple(_MODULES)
FLASH_NEXT = tuple(feature for feature, module in _MODULES.items() if module.startswith("flash_next."))


@dataclass(frozen=True)
class Request:
    features: tuple[str, ...]
    is_named: bool
    unknown: tuple[str, ...] = ()


@dataclass(frozen=True)
class Policy:
    cards: tuple[Card, ...]
    # Whether ours also replace vLLM's hand-written kernels. Those were timed on AMD cards, and ours were not.
    replaces_hand_written: bool
    reason: str

    @property
    def prefers_ours(self) -> bool:
        """A check's layer must be ours, even if vLLM would keep a layer of the model that had its sizes."""
        return self.replaces_hand_written or report.checked.get() is not None

    def won(self, *keys: str) -> bool:
        """Whether, on every card, `tune` has timed some of these calls against vLLM's kernel, and ours won them all."""
        return all({tuning.beats_vllm(card, key) for key in keys} - {None} == {True} for card in self.cards)


def module_of(feature: str) -> ModuleType:
    """This imports parts of vLLM."""
    return importlib.import_module(f"vllm_rocm._vllm.{_MODULES[feature]}")


def checks_of(feature: str) -> ModuleType:
    """The checks of linear layers and of Flash-Next have folders of their own."""
    module = _MODULES[feature]
    has_folder = module.startswith(("linear.", "flash_next."))
    return importlib.import_module(f"vllm_rocm._vllm.checks.{module if has_folder else feature}")


def read_request() -> Request:
    words = os.environ.get(VARIABLE, "").lower().replace(",", " ").split()
    if not words:
        return Request(FEATURES, is_named=False)
    if {"off", "0"} & set(words):
        return Request((), is_named=True)
    features = tuple(feature for feature in FEATURES if feature in words or "all" in words)
    return Request(features, is_named=True, unknown=tuple(word for word in words if word not in (*FEATURES, "all")))


def visible_cards() -> tuple[Card, ...]:
    """Outside a simulation, this starts the GPU's runtime. Raises UnsupportedError unless our kernels run on each."""
    if simulation.card:
        return (simulation.card,)
    return tuple(gpu(index) for index in range(torch.cuda.device_count()))


def decide(request: Request, cards: tuple[Card, ...]) -> Policy:
    """A registration holds for every card, so all must agree. Raises UnsupportedError if nothing can be taken over."""
    if not cards:
        raise UnsupportedError("no GPU is visible")
    archs = ", ".join(dict.fromkeys(card.arch.id for card in cards))
    if request.is_named:
        return Policy(cards, True, f"{VARIABLE} asks for it on {archs}")
    if untried := [card.arch.id for card in cards if not card.arch.machine_code_has_run]:
        raise UnsupportedError(f"our machine code for {untried[0]} has never run, so it waits for {VARIABLE}=all")
    if all(card.arch.refuses_wv_split_k for card in cards):
        return Policy(cards, True, f"none of vLLM's kernels were written for {archs}")
    return Policy(cards, False, f"vLLM keeps its hand-written kernels on {archs}")
