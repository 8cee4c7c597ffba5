"""usage: python -m tools.tiers.sanitize [PYTEST ARGUMENT ...]

Runs the kernel tests on a simulator built with AddressSanitizer and UBSan. The first report ends its process.
"""

import os
import subprocess
import sys

from tools.build import BuildError, cmake, toolchain
from tools.build.config import Config
from tools.tiers import kernel_tests


def ask_compiler(question: str) -> str:
    command = [os.environ.get("CXX", "c++"), question]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def main(pytest_arguments: list[str]) -> int:
    if "clang" in ask_compiler("--version"):
        raise BuildError("it needs GCC's sanitizers. Set CXX to g++.")
    # Python is not instrumented, so the sanitizer must come first, and must find C++'s throw when it starts.
    preload = " ".join(ask_compiler(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    folder = cmake.build(Config("sim"), toolchain.find_torch(), ["_rocm_C"], sanitize=True)
    # Capturing the descriptors would swallow the report, and Python frees little at exit.
    # Newer sanitizers move locals to a stack of their own, which a switch of fibers would free.
    options = "detect_leaks=0:detect_stack_use_after_return=0"
    return kernel_tests.fail_on(folder, ["--capture=sys"], pytest_arguments, LD_PRELOAD=preload, ASAN_OPTIONS=options)


if __name__ == "__main__":
    try:
        sys.exit(int(main(sys.argv[1:])))
    except BuildError as error:
        sys.exit(f"test-sanitized: {error}")
