import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from vllm_rocm._runtime.cards import ARCHS

pytest.importorskip("elftools")

from tools.audit.checks import faults
from tools.audit.code_objects import kernels_in
from tools.audit.fences import FENCES, fence_faults
from tools.build.archs import AUDITED
from tools.build.bundles import code_objects


@pytest.fixture(scope="module")
def kernels(hip, tmp_path_factory):
    built = tmp_path_factory.mktemp("audit") / "flawed.o"
    flags = ["-xhip", "-nogpulib", "-nogpuinc", "-D__HIP_PLATFORM_AMD__", "-O3", "-idirafter", hip.root / "include"]
    flags += ["-include", ROOT / "csrc/rocm/platform/hip_prelude.h", "-I", ROOT / "csrc/rocm", "-std=c++20"]
    flags += [f"--offload-arch={arch}" for arch in AUDITED]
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


@pytest.mark.parametrize("arch", AUDITED)
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("no_release", "no release of its stores"),
        ("release_of_one_wave", "no release of its stores"),
        ("no_barrier", "no barrier after its stores"),
        ("no_acquire", "no acquire before its loads"),
        ("acquire_of_workgroup", "no acquire before its loads"),
    ],
)
def test_a_missing_fence_is_caught(kernels, arch, name, fault):
    assert audit(kernels, name, arch, arch) == [f"{name}: counts with {fault}"]


@pytest.mark.parametrize("arch", AUDITED)
def test_a_device_with_several_l2_caches_must_write_one_back(kernels, arch):
    expected = ["no_write_back: counts with no release of its stores"] * (arch in ("gfx942", "gfx950", "gfx1250"))
    assert audit(kernels, "no_write_back", arch, arch) == expected


@pytest.mark.parametrize("arch", AUDITED)
@pytest.mark.parametrize("name", ["hands_off", "hands_off_in_one_wave", "hands_off_step_by_step"])
def test_a_sound_handoff_passes(kernels, arch, name):
    (kernel,) = (kernel for kernel in kernels[arch] if kernel.name == name)
    assert any("_atomic_" in instruction.mnemonic for instruction in kernel.instructions)
    assert list(fence_faults(ARCHS[arch].generation, kernel)) == []


def test_every_amd_generation_has_its_fences():
    assert set(FENCES) == {arch.generation for name, arch in ARCHS.items() if name.startswith("gfx")}
