"""From the environment and the machine to one build configuration."""

import os
from dataclasses import dataclass

from tools.build import BuildError, archs, toolchain
from tools.build.toolchain import Toolchain, Torch

TARGETS = ("hip", "hip-host", "cuda", "sim")


@dataclass(frozen=True)
class Config:
    target: str
    archs: tuple[str, ...] = ()
    toolchain: Toolchain | None = None


def choose(torch: Torch | None) -> Config:
    target = os.environ.get("VLLM_ROCM_TARGET", "").strip().lower()
    typed = os.environ.get("PYTORCH_ROCM_ARCH", "").strip()
    if target and target not in TARGETS:
        raise BuildError(f"VLLM_ROCM_TARGET={target!r} is not one of {', '.join(TARGETS)}.")
    if not target:
        if typed or (torch and torch.is_rocm) or archs.amd_cards():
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
    chosen = tuple(archs.parse(typed)) if typed else _supported(archs.amd_cards(), "gfx")
    hip = toolchain.find_hip(chosen)
    # With no card in sight, as in an image build, serve every audited arch that this compiler knows.
    return Config(target, chosen or tuple(arch for arch in archs.AUDITED if toolchain.knows(hip.compiler, arch)), hip)


def _supported(cards: list[str], prefix: str) -> tuple[str, ...]:
    supported = tuple(card for card in cards if card in archs.known(prefix))
    if cards and not supported:
        raise BuildError(
            f"vllm_rocm has no kernels for this machine's {', '.join(cards)}; it supports "
            f"{', '.join(archs.known(prefix))}. VLLM_ROCM_TARGET=sim builds the CPU simulator."
        )
    return supported
