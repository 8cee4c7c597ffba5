"""Finds the GPU compilers and the user's torch."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.build import BuildError

OLDEST_TORCH = (2, 10)
OLDEST_CLANG = 19
_GET_HIP = (
    "Install ROCm 6.4 or later (set ROCM_PATH if it is not in /opt/rocm), or on Debian: "
    "apt install clang-22 lld-22 llvm-22 clang-tools-22 libamdhip64-dev. HIP_CLANG_PATH names a compiler's folder."
)


@dataclass(frozen=True)
class Toolchain:
    compiler: Path
    root: Path  # Holds include/.


@dataclass(frozen=True)
class Torch:
    folder: Path
    is_rocm: bool


def find_torch() -> Torch | None:
    """The user's torch if it can be seen, else the build environment's. Never imports it."""
    # pip hides the user's packages from an isolated build through these two variables.
    outside = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    ask = "import importlib.util as u; print(u.find_spec('torch').origin)"
    origin = _output([sys.executable, "-c", ask], outside)
    if not origin and (spec := importlib.util.find_spec("torch")):
        origin = spec.origin or ""
    if not origin:
        return None
    folder = Path(origin).parent
    facts = (folder / "version.py").read_text()
    version = re.search(r"__version__\s*=\s*['\"](\d+)\.(\d+)", facts)
    if version and (int(version[1]), int(version[2])) < OLDEST_TORCH:
        raise BuildError(
            f"vllm_rocm needs torch 2.10 or later, and {folder} is {version[1]}.{version[2]}. Upgrade it first: "
            "this install never replaces your torch."
        )
    return Torch(folder, is_rocm=bool(re.search(r"^hip\b.*=\s*['\"]", facts, re.MULTILINE)))


def find_hip(archs: Sequence[str]) -> Toolchain:
    """The first clang that knows every one of `archs`, and HIP's headers."""
    roots = list(_rocm_roots())
    compilers = [path for path in _clangs(roots) if clang_version(path) >= OLDEST_CLANG]
    if not compilers:
        raise BuildError(f"Found no clang {OLDEST_CLANG} or later to compile for AMD GPUs. {_GET_HIP}")
    root = next((root for root in [*roots, Path("/usr")] if (root / "include/hip/hip_runtime_api.h").exists()), None)
    if root is None:
        raise BuildError(f"Found no HIP headers (hip/hip_runtime_api.h). {_GET_HIP}")
    for compiler in compilers:
        if all(knows(compiler, arch) for arch in archs):
            return Toolchain(compiler, root)
    missing = ", ".join(arch for arch in archs if not knows(compilers[0], arch))
    raise BuildError(f"{compilers[0]} can't compile for {missing}. Leave that out of PYTORCH_ROCM_ARCH, or: {_GET_HIP}")


def find_nvcc() -> Toolchain | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    for found in filter(None, map(shutil.which, candidates)):
        # It may be a wrapper script, so ask it where it lives.
        dry_run = subprocess.run([found, "--dryrun", "-c", "probe.cu"], capture_output=True, text=True, check=False)
        top = re.search(r"^#\$ TOP=(.+)$", dry_run.stderr, re.MULTILINE)
        return Toolchain(Path(found), Path(top[1]).resolve() if top else Path(found).resolve().parents[1])
    return None


def knows(compiler: Path, arch: str) -> bool:
    command = [str(compiler), "--target=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-nogpulib", "-fsyntax-only", "-xc", "-"]
    return subprocess.run(command, input=b"", capture_output=True, check=False).returncode == 0


def clang_version(compiler: Path) -> int:
    major = _output([str(compiler), "-dumpversion"]).split(".")[0]
    return int(major) if major.isdigit() else 0


def _rocm_roots() -> Iterator[Path]:
    named = [os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH")]
    if sdk := shutil.which("rocm-sdk", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])):
        named.append(_output([sdk, "path", "--root"], {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}))
    yield from (Path(root) for root in [*named, "/opt/rocm"] if root)


def _clangs(roots: Sequence[Path]) -> list[Path]:
    if folder := os.environ.get("HIP_CLANG_PATH"):
        if not (Path(folder) / "clang++").exists():
            raise BuildError(f"HIP_CLANG_PATH={folder} holds no clang++. Correct it or unset it.")
        return [Path(folder) / "clang++"]
    in_rocm = [str(root / folder / "clang++") for root in roots for folder in ("lib/llvm/bin", "llvm/bin")]
    on_path = ["amdclang++", *(f"clang++-{version}" for version in range(30, OLDEST_CLANG - 1, -1)), "clang++"]
    return [Path(found) for found in map(shutil.which, in_rocm + on_path) if found]


def _output(command: Sequence[str], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    return done.stdout.strip() if done.returncode == 0 else ""
