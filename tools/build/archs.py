"""Which GPUs to compile for."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tools.build import BuildError

ROOT = Path(__file__).resolve().parents[2]
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
AUDITED = ("gfx906", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx1250")


def known(prefix: str = "gfx") -> list[str]:
    """The ids in the C++ arch table."""
    return re.findall(rf'\{{k\w+, "({prefix}\w+)", \d+\}}', (ROOT / "csrc/rocm/platform/arch.h").read_text())


def parse(typed: str) -> list[str]:
    """Reads PYTORCH_ROCM_ARCH. Feature suffixes are dropped: code built without them runs in every mode."""
    names = [word.split(":")[0] for word in re.split(r"[;,\s\"']+", typed.lower()) if word]
    unknown = [name for name in names if name not in known()]
    if unknown or not names:
        raise BuildError(
            f"PYTORCH_ROCM_ARCH={typed!r} names {', '.join(unknown) or 'no arch'}, which vllm_rocm has no kernels for. "
            f"Choose from {', '.join(known())}; `rocminfo | grep gfx` shows your card's."
        )
    return list(dict.fromkeys(names))


def amd_cards() -> list[str]:
    """The archs of the GPUs that the kernel's driver lists, as the HIP runtime will report them."""
    cards = []
    for properties in sorted(KFD_NODES.glob("*/properties")):
        try:
            found = re.search(r"^gfx_target_version (\d+)", properties.read_text(), re.MULTILINE)
        except OSError:  # A container may not be allowed every card.
            continue
        if found and (version := int(found[1])):
            cards.append(_name(version // 10000, version // 100 % 100, version % 100))
    override = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get("HSA_OVERRIDE_GFX_VERSION", "").strip())
    if cards and override:
        cards.append(_name(*map(int, override.groups())))
    return list(dict.fromkeys(cards))


def nvidia_cards() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return sorted({f"sm_{major}{minor}" for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", listed, re.MULTILINE)})


def _name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"
