"""usage: python -m tools.tiers.isa ARCH RUNNER [PYTEST ARGUMENT ...]

Runs the kernel tests on real AMD machine code, through the real launch layer. RUNNER is the folder of an emulator that
stands in for the HIP runtime; docs/testing.md says what it must provide.
"""

import platform
import sys
from pathlib import Path

from tools.build import BuildError, archs, cmake, toolchain
from tools.build.config import Config
from tools.tiers import kernel_tests


def main(typed: str, runner: str, pytest_arguments: list[str]) -> int:
    if platform.machine() != "x86_64":
        raise BuildError(f"the emulator needs x86-64, and this is {platform.machine()}.")
    if not runner or not (Path(runner) / "isa_runner.py").exists():
        raise BuildError(f"ISA_RUNNER={runner} holds no isa_runner.py.")
    chosen = archs.parse(typed)
    if "gfx1250" in chosen:
        raise BuildError("the emulator can't run gfx1250.")
    hip = toolchain.find_hip(chosen)
    folder = cmake.build(Config("hip-host", tuple(chosen), hip), toolchain.find_torch(), ["_rocm_C"])
    path = str(Path(runner).resolve())
    return max(
        kernel_tests.fail_on(
            folder, ["-p", "tools.tiers.isa_plugin", f"--isa={arch}"], pytest_arguments, PYTHONPATH=path
        )
        for arch in chosen
    )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        sys.exit(int(main(sys.argv[1], sys.argv[2], sys.argv[3:])))
    except BuildError as error:
        sys.exit(f"test-isa: {error}")
