"""Binding to one HIP runtime, with stand-ins for the copies in ROCm and in torch's wheel."""

import subprocess

import pytest

from tests.support import ROOT, run_python

BIND = f"""
import ctypes, runpy, sys
for path in sys.argv[2:]:
    ctypes.CDLL(path)
runpy.run_path({str(ROOT / "vllm_rocm/_hip_runtime.py")!r})["bind"]()
print(ctypes.CDLL(sys.argv[1]).launch())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("hip runtimes")
    sources = {
        "kernels.so": "int hipLaunchKernel(void); int launch(void) { return hipLaunchKernel(); }",
        "torch/libamdhip64.so": "int hipLaunchKernel(void) { return 1; }",
        "rocm/lib/libamdhip64.so": "int hipLaunchKernel(void) { return 2; }",
    }
    for name, source in sources.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", root / name], input=source.encode(), check=True)
    return root


def bind(folder, *loaded):
    return run_python(BIND, folder / "kernels.so", *(folder / name for name in loaded), ROCM_PATH=str(folder / "rocm"))


def test_torchs_copy_wins_over_the_systems(folder):
    assert bind(folder, "torch/libamdhip64.so").stdout == "1\n"


def test_the_systems_copy_serves_a_torch_without_one(folder):
    assert bind(folder).stdout == "2\n"


def test_two_copies_are_refused(folder):
    errors = bind(folder, "torch/libamdhip64.so", "rocm/lib/libamdhip64.so").stderr
    assert "two HIP runtimes are loaded" in errors and "torch/libamdhip64.so" in errors
