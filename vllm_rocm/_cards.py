"""The card, real or simulated, on which a tensor's kernels would run."""

import functools
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_rocm import _library, _plan

ARCHS = {arch.id: arch for arch in _plan.archs()}


@dataclass(frozen=True, eq=False)
class Card:
    arch: _plan.Arch
    name: str
    is_simulated: bool = False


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
def gpu(index: int) -> Card | str:
    """The card with this index, or why our kernels can't run on it. That is warned of once."""
    if _library.TARGET == "sim":
        reason = "this build of vllm_rocm is the CPU simulator alone"
    else:
        name, units = _library.query_device(index)
        if units:
            model = name if _library.TARGET == "hip-host" else torch.cuda.get_device_name(index)
            return Card(ARCHS[name].with_compute_units(units), model)
        reason = f"vllm_rocm was not built for {name}, only for {', '.join(_library.BUILT_ARCHS)}"
    _warn_once(reason)
    return reason


@functools.cache
def _warn_once(reason: str) -> None:
    cure = "Reinstall it with your card's arch in PYTORCH_ROCM_ARCH."
    warnings.warn(f"{reason}, so its functions fall back to torch. {cure}", stacklevel=6)


@functools.cache
def _simulated(name: str) -> Card:
    arch = find_arch(name)
    if _library.TARGET == "sim":
        return Card(arch, f"simulated {arch.id}", is_simulated=True)
    if _library.TARGET == "hip-host" and isinstance(emulated := gpu(0), Card) and emulated.arch.id == arch.id:
        return emulated
    raise RuntimeError(
        f"can't simulate {arch.id}: this is a {_library.TARGET} build of vllm_rocm. "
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
    if _library.TARGET == "sim":
        _library.simulate_process(card.arch.id)
    return card


class _Simulation(threading.local):
    card: Card | None = _process_card()
    reverse_waves = False

    def enter(self, card: Card | None, reverse_waves: bool) -> None:
        self.card, self.reverse_waves = card, reverse_waves
        if _library.TARGET == "sim":
            _library.simulate_thread(card.arch.id if card else "", reverse_waves)


simulation = _Simulation()


@contextmanager
def simulate(arch: str, *, reverse_waves: bool = False) -> Iterator[None]:
    """In this thread, CPU tensors run the kernels as `arch` would.

    `reverse_waves` flips the order in which a workgroup's waves run. No result may depend on it.
    """
    before = simulation.card, simulation.reverse_waves
    simulation.enter(_simulated(plain_name(arch)), bool(reverse_waves))
    try:
        yield
    finally:
        simulation.enter(*before)


def card_of(tensor: Tensor) -> Card | str:
    """The card, or why there is none."""
    if tensor.is_cuda:
        return gpu(tensor.get_device())
    if not tensor.is_cpu:
        return f"no kernels for {tensor.device.type} tensors"
    if simulation.card is None and _library.TARGET == "hip-host":
        return gpu(0)
    return simulation.card or "CPU tensors outside simulate()"
