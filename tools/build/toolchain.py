"""Finds the GPU compilers and the user's torch."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.build import BuildError

OLDEST_TORCH = (2, 10)
OLDEST_CLANG = 19
SYSTEM_ROCM = Path("/opt/rocm")
GET_HIP = (
    "Install torch from AMD's index, which brings a compiler and headers; or ROCm 6.4 or later (set ROCM_PATH if it is "
    "not in /opt/rocm); or on Debian: "
    "apt install clang-22 lld-22 llvm-22 clang-tools-22 libamdhip64-dev. HIP_CLANG_PATH names a compiler's folder."
)
_EMPTY_KERNEL = """
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, void*);
__attribute__((global)) void probe() {}
"""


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
    ask = "import importlib.util as u; print(u.find_spec('torch').origin)"
    origin = output_of([sys.executable, "-c", ask], users_environment())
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


def hip_toolchains(torch: Torch | None) -> list[Toolchain]:
    """Every clang that is new enough, with HIP's headers. The one that belongs to the user's ROCm comes first."""
    roots = rocm_roots(torch)
    compilers = [path for path in _clangs(roots) if clang_version(path) >= OLDEST_CLANG]
    if not compilers:
        raise BuildError(f"Found no clang {OLDEST_CLANG} or later to compile for AMD GPUs. {GET_HIP}")
    found = [Toolchain(compiler, root) for compiler in compilers if (root := _headers_for(compiler, roots))]
    if not found:
        raise BuildError(f"Found no HIP headers (hip/hip_runtime_api.h). {GET_HIP}")
    return found


def _headers_for(compiler: Path, roots: Sequence[Path]) -> Path | None:
    """The ROCm that the compiler is part of, or else the first one. The system's headers come last."""
    system = Path("/usr")
    own = [folder for folder in (*compiler.parents, *compiler.resolve().parents) if folder != system]
    return next((root for root in (*own, *roots, system) if (root / "include/hip/hip_runtime_api.h").exists()), None)


def users_rocm(torch: Torch | None) -> Path | None:
    """The ROCm that the user would expect to be used: the one they named, or else the first that is installed."""
    if os.environ.get("HIP_CLANG_PATH"):
        return None
    roots = rocm_roots(torch)
    if os.environ.get("ROCM_PATH") or os.environ.get("HIP_PATH"):
        return roots[0]
    return next((root for root in roots if root.exists()), None)


def find_hip(archs: Sequence[str]) -> Toolchain:
    """The first toolchain that knows every one of `archs`."""
    toolchains = hip_toolchains(find_torch())
    for found in toolchains:
        if all(knows(found.compiler, arch) for arch in archs):
            return found
    first = toolchains[0].compiler
    missing = ", ".join(arch for arch in archs if not knows(first, arch))
    raise BuildError(f"{first} can't compile for {missing}. Leave that out, or: {GET_HIP}")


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


def emits_gfx1250_opening(compiler: Path) -> bool:
    """Whether kernels open with the global memory instruction and the v_nop that this chip requires.

    Vendors backport it, so a version number can't tell. An empty kernel has no other reason to hold the pair.
    """
    v_nop = re.escape(bytes.fromhex("0000007e"))
    global_instruction = rb"...\xee........"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "probe.hip"
        source.write_text(_EMPTY_KERNEL)
        output = source.with_suffix(".o")
        flags = ["-x", "hip", "-nogpulib", "-nogpuinc", "-O3", "--cuda-device-only", "--no-offload-new-driver"]
        output_of([str(compiler), *flags, "--offload-arch=gfx1250", "-c", str(source), "-o", str(output)])
        code = output.read_bytes() if output.exists() else b""
    return bool(re.search(global_instruction + v_nop + b"|" + v_nop + global_instruction, code, re.DOTALL))


def clang_version(compiler: Path) -> int:
    major = output_of([str(compiler), "-dumpversion"]).split(".")[0]
    return int(major) if major.isdigit() else 0


def rocm_roots(torch: Torch | None) -> list[Path]:
    """The folders that may hold a ROCm: those that the user named, then AMD's Python packages, then the system's."""
    roots = [os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH")]
    if torch:
        roots.append(str(torch.folder.parent / "_rocm_sdk_core"))
    if sdk := shutil.which("rocm-sdk", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])):
        roots.append(output_of([sdk, "path", "--root"], users_environment()))  # It answers only with rocm[devel].
    return [Path(root).absolute() for root in [*roots, str(SYSTEM_ROCM)] if root]


def users_environment() -> dict[str, str]:
    """This process's, without the two variables through which pip hides the user's packages from an isolated build."""
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}


def _clangs(roots: Sequence[Path]) -> list[Path]:
    if folder := os.environ.get("HIP_CLANG_PATH"):
        if not (Path(folder) / "clang++").exists():
            raise BuildError(f"HIP_CLANG_PATH={folder} holds no clang++. Correct it or unset it.")
        return [Path(folder).absolute() / "clang++"]
    places = ("lib/llvm/bin/clang++", "llvm/bin/clang++", "lib/llvm/bin/amdclang++")
    in_rocm = [str(root / place) for root in roots for place in places]
    on_path = ["amdclang++", *(f"clang++-{version}" for version in range(30, OLDEST_CLANG - 1, -1)), "clang++"]
    return [Path(found) for found in map(shutil.which, in_rocm + on_path) if found]


def output_of(command: Sequence[str], environment: dict[str, str] | None = None) -> str:
    """What a probe prints. It is empty if the probe fails, can't start, or hangs, as a runtime may on a sick driver."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=120, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
