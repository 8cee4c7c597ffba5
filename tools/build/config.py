"""From the environment and the machine to one build configuration."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tools.build import BuildError, archs, toolchain
from tools.build.toolchain import Toolchain, Torch

TARGETS = ("hip", "hip-host", "cuda", "sim")


@dataclass(frozen=True)
class Config:
    target: str
    archs: tuple[str, ...] = ()
    toolchain: Toolchain | None = None
    notices: tuple[
        str, ...
    ] = ()  # Where the build differs from what was asked. pip hides them, so `check` repeats them.


def choose(torch: Torch | None) -> Config:
    target = os.environ.get("VLLM_ROCM_TARGET", "").strip().lower()
    typed = os.environ.get("PYTORCH_ROCM_ARCH", "").strip()
    if target and target not in TARGETS:
        raise BuildError(f"VLLM_ROCM_TARGET={target!r} is not one of {', '.join(TARGETS)}.")
    if not target:
        if typed or (torch and torch.is_rocm) or archs.amd_cards(torch):
            target = "hip"
        elif set(archs.nvidia_cards()) & set(archs.known("sm_")) and toolchain.find_nvcc():
            target = "cuda"
        else:
            target = "sim"
    if target == "sim":
        return Config(target)
    if target == "cuda":
        nvcc = toolchain.find_nvcc()
        if nvcc is None:
            raise BuildError("VLLM_ROCM_TARGET=cuda needs nvcc. Install the CUDA toolkit, or set CUDA_HOME.")
        return Config(target, _supported(archs.nvidia_cards(), "sm_") or ("sm_90",), nvcc)
    # An emulator runs hip-host, so the machine's cards don't matter to it.
    return _choose_hip(target, typed, archs.amd_cards(torch) if target == "hip" else [], torch)


def _choose_hip(target: str, typed: str, cards: list[str], torch: Torch | None) -> Config:
    known = archs.known()
    named = archs.split(typed)
    # With no card in sight, as in an image build, the library must serve whichever it meets later.
    wanted = _wanted_archs(named, cards) if typed else _supported(cards, "gfx") or known
    obstacles = {
        found: {arch: obstacle for arch in wanted if (obstacle := _obstacle(found, arch))}
        for found in toolchain.hip_toolchains(torch)
    }

    def cost(found: Toolchain) -> tuple[int, int, int]:
        # An arch that nobody asked for by name is no reason to pass over the compiler of the user's own ROCm.
        missing = obstacles[found].keys()
        return len(missing & set(cards)), len(missing & set(named) - {"gfx1250"}), len(missing) == len(wanted)

    hip = min(obstacles, key=cost)
    left_out = [f"{arch} was left out: {obstacle}." for arch, obstacle in obstacles[hip].items()]
    built = tuple(arch for arch in wanted if arch not in obstacles[hip])
    if not built:
        cure = "Name a newer ROCm in ROCM_PATH, or a newer compiler's folder in HIP_CLANG_PATH."
        raise BuildError(f"No arch is left to build. {' '.join(left_out)} {cure}")

    notices = [
        f"This machine's {card} was left out: vllm_rocm has no kernels for it." for card in cards if card not in known
    ]
    if unknown := [repr(name) for name in named if name not in known]:
        notices.append(f"PYTORCH_ROCM_ARCH named {', '.join(unknown)}, which vllm_rocm has no kernels for.")
    if typed and (added := [arch for arch in built if arch not in named]):
        notices.append(f"PYTORCH_ROCM_ARCH did not name this machine's {', '.join(added)}, so the build added it.")
    if (rocm := toolchain.users_rocm(torch)) and not hip.compiler.is_relative_to(rocm):
        notices.append(
            f"The build used {hip.compiler}, because {rocm} has no clang {toolchain.OLDEST_CLANG} or later that can "
            "build these archs."
        )
    return Config(target, built, hip, (*notices, *left_out))


def _wanted_archs(named: list[str], cards: list[str]) -> Sequence[str]:
    """The variable is often inherited from an image that was made for other cards, so the machine's own join it."""
    known = archs.known()
    if not set(named) & set(known):
        raise BuildError(
            f"PYTORCH_ROCM_ARCH names no arch that vllm_rocm has kernels for: {named}. Unset it to build for this "
            f"machine's cards, or choose from {', '.join(known)}."
        )
    return [arch for arch in dict.fromkeys(named + cards) if arch in known]


def _obstacle(hip: Toolchain, arch: str) -> str | None:
    """Why this toolchain can't make kernels that run on `arch`."""
    if not toolchain.knows(hip.compiler, arch):
        return f"{hip.compiler} does not know it"
    if arch == "gfx1250" and not toolchain.emits_gfx1250_opening(hip.compiler):
        return f"{hip.compiler} omits the sequence that its kernels must open with, which ROCm 10 and clang 23 emit"
    return None


def _supported(cards: list[str], prefix: str) -> tuple[str, ...]:
    supported = tuple(card for card in cards if card in archs.known(prefix))
    if cards and not supported:
        raise BuildError(
            f"vllm_rocm has no kernels for this machine's {', '.join(cards)}; it supports "
            f"{', '.join(archs.known(prefix))}. VLLM_ROCM_TARGET=sim builds the CPU simulator."
        )
    return supported
