"""What the user asked for, and where our kernels replace vLLM's."""

import os
from dataclasses import dataclass

import torch

from vllm_rocm import _cards, _tuning
from vllm_rocm._cards import Card

VARIABLE = "VLLM_ROCM_PLUGIN"
FAMILIES = ("linear", "ops", "norms", "int4", "attention")


@dataclass(frozen=True)
class Request:
    families: tuple[str, ...]
    is_named: bool
    unknown: tuple[str, ...] = ()


@dataclass(frozen=True)
class Policy:
    cards: tuple[Card, ...]
    # Whether ours also replace the kernels of vLLM's that work. Those were timed on AMD cards, and ours were not.
    prefers_ours: bool
    reason: str


def read_request() -> Request:
    words = os.environ.get(VARIABLE, "").lower().replace(",", " ").split()
    if not words:
        return Request(FAMILIES, is_named=False)
    if {"off", "0"} & set(words):
        return Request((), is_named=True)
    families = tuple(family for family in FAMILIES if family in words or "all" in words)
    return Request(families, is_named=True, unknown=tuple(word for word in words if word not in (*FAMILIES, "all")))


def visible_cards() -> list[Card | str]:
    """Outside a simulation, this starts the GPU's runtime."""
    if _cards.simulation.card:
        return [_cards.simulation.card]
    return [_cards.gpu(index) for index in range(torch.cuda.device_count())]


def decide(request: Request, visible: list[Card | str]) -> Policy | str:
    """The policy, or why nothing can be taken over. A registration holds for every card, so all must agree."""
    cards = tuple(card for card in visible if isinstance(card, Card))
    if not visible or len(cards) < len(visible):
        return next((reason for reason in visible if isinstance(reason, str)), "no GPU is visible")
    archs = ", ".join(dict.fromkeys(card.arch.id for card in cards))
    if request.is_named:
        return Policy(cards, True, f"{VARIABLE} asks for it on {archs}")
    if all(map(_lacks_vllms_kernels, cards)):
        return Policy(cards, True, f"vLLM has no skinny kernels for {archs}")
    if all(_lacks_vllms_kernels(card) or _tuning.is_tuned(card) for card in cards):
        return Policy(cards, True, f"`vllm-rocm tune` has measured this {archs}")
    return Policy(cards, False, f"vLLM's own kernels stay on {archs} until `vllm-rocm tune` or {VARIABLE} picks ours")


def _lacks_vllms_kernels(card: Card) -> bool:
    return card.arch.family == "rdna2" or card.arch.id == "gfx1250"
