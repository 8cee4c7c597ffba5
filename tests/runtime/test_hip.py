"""AttentionBinding to one HIP runtime, with stand-ins for the copies in ROCm and in torch's wheel."""

import json
import re
import shutil
import subprocess

import pytest
import torch

from tests.support import ROOT, run_python
from tools.build import cmake, config, toolchain

BIND = f"""
import ctypes, runpy, sys
for path in sys.argv[2:]:
    ctypes.CDLL(path)
runpy.run_path({str(ROOT / "vllm_rocm/_runtime/hip.py")!r})["bind"]()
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


def test_a_system_copy_that_does_not_load_is_an_import_error(folder, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so").write_text("not a library")
    last_line = run_python(BIND, folder / "kernels.so", ROCM_PATH=str(tmp_path)).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and str(tmp_path) in last_line and "Install a ROCm build" in last_line


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="it fetches the HIP runtime with micromamba")
@pytest.mark.skipif(bool(torch.version.hip), reason="this torch brings a runtime of its own")
def test_the_import_binds_to_the_real_runtime(tmp_path):
    rocm = tmp_path / "rocm"
    fetch = ["micromamba", "create", "-qy", "-p", rocm, "-c", "conda-forge", "hip-runtime-amd=6.3.3"]
    subprocess.run(fetch, check=True)
    # With two archs, the runtime also reads a bundle that the build has joined.
    archs = ("gfx1030", "gfx942")
    chosen = config.Config("hip", archs, toolchain.find_hip(archs), notices=("A notice.",))
    library = cmake.build(chosen, toolchain.find_torch(), ["_rocm_C"]) / "_rocm_C.so"
    environment = {"ROCM_PATH": str(rocm), "_VLLM_ROCM_LIBRARY": str(library)}
    check = "from vllm_rocm.__main__ import main; main()"

    done = run_python(check, "check", "--json", LD_PRELOAD=str(rocm / "lib/libstdc++.so.6"), **environment)
    report = json.loads(done.stdout)
    assert [name.partition(".so.")[2][:3] for name in report["hip_runtimes"]] == ["6.3"]
    assert report["built_archs"] == "gfx1030 gfx942" and "clang version" in report["compiler"]
    assert report["cautions"] == ["A notice."] and "Install torch's ROCm build" in report["faults"][0]

    # torch has loaded the system's libstdc++ by then, which may be too old for this runtime.
    done = run_python("import vllm_rocm", **environment)
    assert done.returncode == 0 or re.match(r"ImportError: .*LD_PRELOAD", done.stderr.splitlines()[-1])
