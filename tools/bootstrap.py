"""usage: python3 -m tools.bootstrap EXTRA ...

Makes .venv/ hold this checkout, built, with those extras. A torch that is already installed is kept.
"""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from tools.build import archs

VENV = archs.ROOT / ".venv"
PYTHON = VENV / "bin/python"
TESTED_TORCH = "torch==2.13.0"
BUILD_TOOLS = ("setuptools>=70.1", "pybind11>=2.12", "cmake>=3.21", "ninja")
BUILD_VARIABLES = ("VLLM_ROCM_TARGET", "PYTORCH_ROCM_ARCH", "VLLM_ROCM_WERROR", "ROCM_PATH", "HIP_CLANG_PATH", "CXX")


def in_venv(*arguments: str) -> None:
    if subprocess.run([PYTHON, *arguments], cwd=archs.ROOT, check=False).returncode:
        sys.exit(f"set-up failed at: python {' '.join(arguments)}")


def provide_torch() -> None:
    has_torch = "import importlib.util as u, sys; sys.exit(u.find_spec('torch') is None)"
    if subprocess.run([PYTHON, "-c", has_torch], check=False).returncode == 0:
        return
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        # --system-site-packages would miss a torch that lives in another virtual environment.
        site = next(VENV.glob("lib/python*/site-packages"))
        (site / "outer_torch.pth").write_text(f"{Path(spec.origin).parents[1]}\n")
    elif archs.amd_cards() and os.environ.get("VLLM_ROCM_TARGET") != "sim":
        sys.exit("This machine has an AMD GPU and no torch. Install torch for ROCm first: PyPI's is for NVIDIA.")
    else:
        in_venv("-m", "pip", "install", TESTED_TORCH)


def fingerprint() -> str:
    inputs = [*archs.ROOT.glob("csrc/**/*.*"), *archs.ROOT.glob("vllm_rocm/*.so"), *archs.ROOT.glob("tools/build/*.py")]
    inputs += [archs.ROOT / name for name in ("CMakeLists.txt", "setup.py", "pyproject.toml")]
    state = (
        sorted((str(path), path.stat().st_mtime_ns) for path in inputs),
        [os.environ.get(v) for v in BUILD_VARIABLES],
    )
    return hashlib.sha256(repr(state).encode()).hexdigest()


def main(extras: list[str]) -> None:
    if not (VENV / "bin/pip").exists() and subprocess.run([sys.executable, "-m", "venv", VENV], check=False).returncode:
        sys.exit("Could not make .venv/. On Debian: apt install python3-venv python3-dev g++")
    stamp = VENV / "installed"
    built, *installed = stamp.read_text().split() if stamp.exists() else [""]
    if built == fingerprint() and set(extras) <= set(installed):
        return
    provide_torch()
    in_venv("-m", "pip", "install", "--quiet", *BUILD_TOOLS)
    print("Building vllm_rocm. The first time takes a few minutes.", flush=True)
    in_venv("-m", "pip", "install", "--quiet", "--no-build-isolation", "-e", f".[{','.join(extras)}]")
    stamp.write_text(" ".join([fingerprint(), *sorted({*installed, *extras})]))


if __name__ == "__main__":
    main(sys.argv[1:])
