"""Runs the kernel tests on another build than the installed one."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.build.archs import ROOT


def fail_on(build: Path, options: Sequence[str], selection: Sequence[str], **environment: str) -> bool:
    """An empty `selection` means all of them."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", *options]
    environment = {**os.environ, **environment, "_VLLM_ROCM_LIBRARY": str(build / "_rocm_C.so"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([*command, *(selection or ["tests/kernels"])], cwd=ROOT, env=environment, check=False)
    return done.returncode != 0
