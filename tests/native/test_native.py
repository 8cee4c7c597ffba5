"""The simulator's own checks and the device layer, through small C++ programs."""

import subprocess

import pytest

from tests.support import ROOT

SIMULATOR = ("csrc/sim/fiber.cpp", "csrc/sim/matrix.cpp", "csrc/sim/workgroup.cpp", "csrc/rocm/platform/launch_log.cpp")


def compiled(folder, *sources):
    flags = [
        "-std=c++20",
        "-O1",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-pthread",
        "-Icsrc",
        "-Icsrc/rocm",
        '-DVLLM_ROCM_ARCHS="gfx942 gfx1030"',
    ]
    subprocess.run(["c++", *flags, *sources, "-o", folder / "program"], cwd=ROOT, check=True)
    return lambda *arguments: (
        subprocess.run([folder / "program", *arguments], capture_output=True, text=True, check=True).stdout
    )


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("faulty"), "tests/native/faulty_kernels.cpp", *SIMULATOR)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("none", "127 127"),
        ("race", "NaN 127"),
        ("awaited copy", "127 127"),
        ("late copy", "NaN NaN"),
        ("deadlock", "kernel faulty on gfx1100: deadlock"),
        ("divergence", "divergence: the lanes of wave 0"),
        ("misaligned", "thread 0 made a misaligned access"),
        ("mirror", "lanes 16-31 do not repeat lanes 0-15"),
        ("overrun", "wrote LDS up to byte 1020, past the 512 planned"),
        ("bound", "a block of 256 exceeds the launch bound of 128"),
        ("cap", "65540 bytes of LDS exceed the cap of 65536"),
        ("grid", "a grid of 1 x 65536 is outside the limits"),
    ],
)
def test_the_simulator_reports(faulty, fault, report):
    assert report in faulty(fault)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("none", "73536 73536"),
        ("none, step by step", "73536 73536"),
        ("no release", "no release before its count"),
        ("late release", "no release before its count"),
        ("no acquire", "no acquire after the count"),
        ("early acquire", "no acquire after the count"),
        ("no barrier before the count", "no barrier between its store and the release"),
        ("LDS barrier before the count", "no barrier between its store and the release"),
        ("LDS barrier after the count", "no barrier after the acquire"),
        ("no store", "that nobody has stored"),
        ("no reset", "left a counter that is not zero"),
    ],
)
def test_the_simulator_reports_a_broken_handoff(faulty, fault, report):
    assert report in faulty(fault, "handoff")


def test_each_launch_gets_its_own_devices_stream_and_wave_size(tmp_path):
    planners = ROOT / "csrc/rocm/gemm/plan.cpp", *ROOT.glob("csrc/rocm/gemm/*/*.cpp")
    platform = "csrc/rocm/platform/device.cpp", "csrc/rocm/platform/launch_log.cpp"
    program = compiled(tmp_path, "tests/native/two_devices.cpp", *platform, *planners)
    failure = (
        "a failed launch. GPU 2 is gfx1100, which vllm_rocm was not built for, and that can stop its kernels on the "
        "others too. Add it to PYTORCH_ROCM_ARCH, or hide it with HIP_VISIBLE_DEVICES"
    )
    on_second = "launch on 1, stream b, 32 threads"
    after_second = "72 units, back on 0"
    on_first = ["launch on 0, stream a, 64 threads", "304 units, back on 0"]
    assert program().splitlines() == [
        "query 1",
        on_second,
        "query 0",
        "query 2",
        failure,
        after_second,
        *on_first,
        on_second,
        "a failed launch",
        after_second,
        "gfx1100 is not built",
    ]
