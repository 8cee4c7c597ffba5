"""The card, real or simulated, on which a tensor's kernels would run."""

import functools
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._runtime import library
from vllm_rocm._runtime.errors import UnsupportedError

ARCHS = {arch.id: arch for arch in _plan.archs()}


@dataclass(frozen=True, eq=False)
class Card:
    arch: _plan.Arch
    name: str
    is_simulated: bool = False
    # Within `planning`, each op adds its launches here with its name, and makes none of them.
    planned: list[tuple[str, _plan.PlannedLaunch]] | None = None


def plain_name(arch: str) -> str:
    """gfx942 from GFX942:sramecc+:xnack-."""
    if not isinstance(arch, str):
        raise TypeError(f"arch must be a name such as 'gfx942', not {arch!r}")
    return arch.strip().lower().partition(":")[0]


def find_arch(name: str) -> _plan.Arch:
    if plain_name(name) not in ARCHS:
        raise ValueError(f"unknown arch {name!r}; vllm_rocm knows {', '.join(ARCHS)}")
    return ARCHS[plain_name(name)]


@functools.cache
def gpu(index: int) -> Card:
    """The card with this index. If our kernels can't run on it, this warns once and raises UnsupportedError."""
    if library.TARGET == "sim":
        reason = "this build of vllm_rocm is the CPU simulator alone"
        cure = "Reinstall it with your card's arch in PYTORCH_ROCM_ARCH."
    else:
        name, compute_units = library.query_device(index)
        if compute_units:
            model = name if library.TARGET == "hip-host" else torch.cuda.get_device_name(index)
            return Card(ARCHS[name].with_compute_units(compute_units), model)
        reason = f"vllm_rocm was not built for {name}, only for {', '.join(library.BUILT_ARCHS)}"
        cure = cure_for(name)
    _warn_once(reason, cure)
    raise UnsupportedError(reason)


def cure_for(arch: str) -> str:
    """What to do about a card that the library has no code for."""
    hide = "hide that card with HIP_VISIBLE_DEVICES"
    if arch not in ARCHS:
        return f"It has no kernels for {arch}; {hide}."
    return f"Reinstall it with {arch} in PYTORCH_ROCM_ARCH, or {hide}."


@functools.cache
def _warn_once(reason: str, cure: str) -> None:
    # The build's notices may say why an arch is missing, and nobody saw them if pip ran the build.
    sentences = f"{reason}, so its functions fall back to torch.", cure, *library.BUILD_NOTICES
    warnings.warn(" ".join(sentences), stacklevel=8)


@functools.cache
def _simulated(name: str) -> Card:
    arch = find_arch(name)
    if library.TARGET == "sim":
        return Card(arch, f"simulated {arch.id}", is_simulated=True)
    if library.TARGET == "hip-host" and library.query_device(0)[0] == arch.id and arch.id in library.BUILT_ARCHS:
        return gpu(0)
    raise RuntimeError(
        f"can't simulate {arch.id}: this is a {library.TARGET} build of vllm_rocm. "
        "Reinstall it with VLLM_ROCM_TARGET=sim for the simulator."
    )


def _process_card() -> Card | None:
    name = os.environ.get("VLLM_ROCM_SIMULATE", "").strip()
    if not name:
        return None
    try:
        card = _simulated(name)
    except (ValueError, RuntimeError) as error:
        raise ImportError(f"VLLM_ROCM_SIMULATE={name}: {error}") from None
    if library.TARGET == "sim":
        library.simulate_process(card.arch.id)
    return card


class _Simulation(threading.local):
    card: Card | None = _process_card()
    reverse_waves = False
    meta_card: Card | None = None

    def enter(self, card: Card | None, reverse_waves: bool) -> None:
        self.card = card
        self.reverse_waves = reverse_waves
        if library.TARGET == "sim":
            library.simulate_thread(card.arch.id if card else "", reverse_waves)


simulation = _Simulation()


@contextmanager
def simulate(arch: str, *, reverse_waves: bool = False) -> Iterator[None]:
    """A context in which this thread's CPU tensors run the kernels as `arch` would. Contexts nest.

    Args:
        arch: A name such as "gfx1030", with or without feature suffixes.
        reverse_waves: Runs each workgroup's waves in the other order. No result may depend on it.

    Raises:
        ValueError: if the arch is unknown.
        RuntimeError: if this is a GPU build, which has no simulator.
    """
    before = simulation.card, simulation.reverse_waves
    simulation.enter(_simulated(plain_name(arch)), bool(reverse_waves))
    try:
        yield
    finally:
        simulation.enter(*before)


@contextmanager
def planning(card: Card) -> Iterator[list[tuple[str, _plan.PlannedLaunch]]]:
    """A context in which this thread's meta tensors count as on this card. It yields the launches of their ops."""
    planned: list[tuple[str, _plan.PlannedLaunch]] = []
    simulation.meta_card = replace(card, planned=planned)
    try:
        yield planned
    finally:
        simulation.meta_card = None


def card_of(tensor: Tensor) -> Card:
    """Raises UnsupportedError if the tensor is on no card that our kernels run on."""
    if tensor.is_cuda:
        return gpu(tensor.get_device())
    if not tensor.is_cpu:
        if tensor.is_meta and simulation.meta_card:
            return simulation.meta_card
        raise UnsupportedError(f"no kernels for {tensor.device.type} tensors")
    if card := simulation.card:
        return card
    if library.TARGET == "hip-host":
        return gpu(0)
    raise UnsupportedError("CPU tensors outside simulate()")
