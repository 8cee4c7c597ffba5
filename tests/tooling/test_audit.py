import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from vllm_rocm._runtime.cards import ARCHS

pytest.importorskip("elftools")

from tools.audit.checks import faults
from tools.audit.code_objects import kernels_in
from tools.build.bundles import code_objects


@pytest.fixture(scope="module")
def kernels(hip, tmp_path_factory):
    built = tmp_path_factory.mktemp("audit") / "flawed.o"
    flags = ["-xhip", "-nogpulib", "-nogpuinc", "-D__HIP_PLATFORM_AMD__", "-O3", "-idirafter", hip.root / "include"]
    flags += ["-include", ROOT / "csrc/rocm/platform/hip_prelude.h", "--offload-arch=gfx1030", "--offload-arch=gfx942"]
    subprocess.run(
        [hip.compiler, *flags, "-c", Path(__file__).with_name("flawed_kernels.hip"), "-o", built], check=True
    )
    return {arch: kernels_in(image, hip.compiler) for arch, image in code_objects(built).items()}


def audit(kernels, name, built_for, planned_for):
    compiled = [kernel for kernel in kernels[built_for] if kernel.name == name]
    return faults(ARCHS[planned_for], [SimpleNamespace(kernel=name, threads=256, lds_bytes=2048)], compiled)


@pytest.mark.parametrize("arch", ["gfx1030", "gfx942"])
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("absent", "missing from the code object"),
        ("stub", "is a stub"),
        ("traps", "has a trap"),
        ("low_bound", "launch bound of 64, below the planned block of 256"),
        ("much_lds", "needs 66048 bytes of LDS, over the cap of 65536"),
        ("scratch", "bytes of scratch"),
        ("spills", "spills: spills"),
    ],
)
def test_each_fault_is_caught(kernels, arch, name, fault):
    assert any(fault in found for found in audit(kernels, name, arch, arch))


def test_a_kernel_that_no_plan_reaches_is_caught_unless_it_is_empty(kernels):
    found = faults(ARCHS["gfx942"], [], [kernel for kernel in kernels["gfx942"] if kernel.name in ("sound", "stub")])
    assert found == ["sound: is compiled, but no plan can reach it"]


def test_a_sound_kernel_passes_unless_its_wave_size_is_wrong(kernels):
    assert audit(kernels, "sound", "gfx942", "gfx942") == []
    assert audit(kernels, "sound", "gfx942", "gfx1030") == ["sound: has a wave size of 64, and is planned for 32"]
