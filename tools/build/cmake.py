"""Runs CMake and ninja for one configuration."""

import hashlib
import importlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.build import BuildError
from tools.build.archs import ROOT
from tools.build.config import Config
from tools.build.toolchain import Torch, output_of

BUILDS = ROOT / "build"


def build(config: Config, torch: Torch | None, targets: Sequence[str] = (), *, sanitize: bool = False) -> Path:
    """Builds incrementally, and returns the build folder.

    Configurations with the same compilers share a folder, so an arch's kernels are compiled once for all of them.
    """
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "VLLM_ROCM_GPU_COMPILER": config.toolchain.compiler if config.toolchain else "",
        "VLLM_ROCM_GPU_ROOT": config.toolchain.root if config.toolchain else "",
        "VLLM_ROCM_SANITIZE": "ON" if sanitize else "OFF",
    }
    identity = hashlib.sha256(repr((options, ROOT, os.environ.get("CXX"))).encode()).hexdigest()[:8]
    folder = BUILDS / f"{config.target.removesuffix('-host')}-{identity}"
    options |= {
        "VLLM_ROCM_TARGET": config.target,
        "VLLM_ROCM_ARCHS": ";".join(config.archs),
        "CMAKE_MAKE_PROGRAM": _program("ninja"),
        "VLLM_ROCM_TORCH_DIR": torch.folder if torch else "",
        "VLLM_ROCM_PYBIND11_INCLUDE": importlib.import_module("pybind11").get_include(),
        "VLLM_ROCM_WERROR": "ON" if os.environ.get("VLLM_ROCM_WERROR") == "1" else "OFF",
    }
    cmake = _program("cmake")
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    write_record(config, folder / "build_record.h")
    _run([cmake, "-G", "Ninja", "-S", str(ROOT), "-B", str(folder), "--log-level=WARNING", *definitions])
    _run([cmake, "--build", str(folder), "-j", jobs, *(["--target", *targets] if targets else [])])
    return folder


def write_record(config: Config, header: Path) -> None:
    """The library carries this record, because pip hides what a build prints."""
    banner = output_of([str(config.toolchain.compiler), "--version"]) if config.toolchain else ""
    compiler = next((line for line in banner.splitlines() if "version" in line or "release" in line), "")
    # Users publish the notices in reports, so their home folder stays out.
    home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111 (Path.home raises for a user with none.)
    notices = [notice.replace(f" {home}/", " ~/") if home else notice for notice in config.notices]
    record = json.dumps({"compiler": compiler, "notices": notices})
    text = f"#define VLLM_ROCM_BUILD_RECORD {json.dumps(record)}\n"  # The JSON of an ASCII string is a C literal.
    if not header.exists() or header.read_text() != text:
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(text)


def _program(name: str) -> str:
    # In an isolated build the interpreter's own folder may hold a launcher whose package is hidden.
    for found in (shutil.which(name), shutil.which(name, path=Path(sys.executable).parent)):
        if found and subprocess.run([found, "--version"], capture_output=True, check=False).returncode == 0:
            return found
    raise BuildError(f"Found no {name}. Install it with: pip install {name}")


def _run(command: Sequence[str]) -> None:
    if subprocess.run(command, check=False).returncode:
        raise BuildError("CMake failed; its output is above. The host compiler must know C++20 (g++ 11 or later).")
