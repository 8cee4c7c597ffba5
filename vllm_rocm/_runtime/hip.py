"""Binds the kernels' library to one HIP runtime: the one torch loaded.

Users often have a copy in their ROCm and another in torch's wheel, and a stream from one is garbage to the other. So
the library links neither, and takes its HIP symbols from whichever copy is made global here.
"""

import ctypes
import ctypes.util
import os
from pathlib import Path


def mapped() -> list[str]:
    """The copies of the HIP runtime in this process."""
    copies: dict[tuple[str, str], str] = {}
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        *_, device, inode, path = line.split(maxsplit=5)
        if Path(path).name.startswith("libamdhip64"):
            copies[device, inode] = path
    return sorted(copies.values())


def two_copies(copies: list[str]) -> str:
    return (
        f"two HIP runtimes are loaded ({' and '.join(copies)}), and their streams don't mix. Import torch before "
        "whatever loads the other, and take the other's folder out of LD_LIBRARY_PATH and LD_PRELOAD."
    )


def bind() -> None:
    copies = mapped()
    if len(copies) > 1:
        raise ImportError(f"vllm_rocm: {two_copies(copies)}")
    if copies:
        ctypes.CDLL(copies[0], mode=os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    elif not hasattr(ctypes.CDLL(None), "hipLaunchKernel"):
        _load_system_copy()


def _load_system_copy() -> None:
    """A torch without ROCm brings none. The planners and `vllm-rocm check` are still of use there."""
    in_rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm") / "lib/libamdhip64.so"
    found = str(in_rocm) if in_rocm.exists() else ctypes.util.find_library("amdhip64")
    if found is None:
        raise ImportError(
            "vllm_rocm was built for AMD GPUs, but torch loaded no HIP runtime and the system has none. "
            "Install a ROCm build of torch."
        )
    try:
        ctypes.CDLL(found, mode=os.RTLD_GLOBAL)
    except OSError as error:
        raise ImportError(
            f"vllm_rocm was built for AMD GPUs, but torch loaded no HIP runtime and the system's won't load: {error}. "
            "Install a ROCm build of torch, which brings its own. To use the system's, put the libraries that it needs "
            "in LD_LIBRARY_PATH, or its own libstdc++ in LD_PRELOAD; ROCM_PATH picks another ROCm."
        ) from error
