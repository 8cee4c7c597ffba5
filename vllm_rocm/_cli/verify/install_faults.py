"""The usual ways in which an install goes wrong, each with its cure."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from vllm_rocm._runtime import cards, hip, library

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_GET_ROCM_TORCH = "Install torch's ROCm build (the README links AMD's guide), then reinstall vllm_rocm."


def has_amd_card() -> bool:
    for properties in KFD_NODES.glob("*/properties"):
        try:
            if re.search(r"^gfx_target_version [1-9]", properties.read_text(), re.MULTILINE):
                return True
        except OSError:
            continue
    return False


def faults() -> Iterator[str]:
    """Each of these keeps our kernels off the card."""
    target = library.TARGET
    wants_rocm = target == "hip" or has_amd_card()
    if wants_rocm and not torch.version.hip:
        yield f"torch {torch.__version__} is a {'CUDA' if torch.version.cuda else 'CPU'} build. {_GET_ROCM_TORCH}"
    elif target == "sim" and torch.version.hip:
        yield "vllm_rocm was built as the simulator. Reinstall it with your card's arch in PYTORCH_ROCM_ARCH."
    elif target in ("hip", "cuda") and not torch.cuda.is_available():
        yield (
            "torch sees no GPU. Check the driver, *_VISIBLE_DEVICES, and your access to /dev/kfd (group render), or "
            "on WSL to /dev/dxg."
        )
    elif target in ("hip", "cuda"):
        for index in range(torch.cuda.device_count()):
            arch, units = library.query_device(index)
            if not units:
                built = ", ".join(library.BUILT_ARCHS)
                yield f"GPU {index} is {arch}, and vllm_rocm was built for {built}. {cards.cure_for(arch)}"
    if len(copies := hip.mapped()) > 1:
        yield hip.two_copies(copies)


def cautions() -> Iterator[str]:
    yield from library.BUILD_NOTICES
    if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):
        yield (
            f"HSA_OVERRIDE_GFX_VERSION={override} makes the card pass for another arch, whose kernels it then runs. "
            "Across generations that crashes or gives wrong results. Unset it, unless torch itself needs it."
        )
