"""Builds the kernels' library and the planners' module with CMake. The metadata is in pyproject.toml."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools.build import BuildError, cmake, config, toolchain


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith("_rocm_C"):  # It holds no Python, so it carries no Python version.
            return str(Path(*fullname.split("."))) + ".so"
        return str(super().get_ext_filename(fullname))

    def build_extensions(self) -> None:
        torch = toolchain.find_torch()
        if torch is None:
            raise BuildError("The build needs torch's headers. Install torch 2.10 or later first.")
        chosen = config.choose(torch)
        for notice in chosen.notices:
            print(f"vllm_rocm: {notice}", file=sys.stderr)
        folder = cmake.build(chosen, torch)
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / destination.name, destination)


try:
    users_torch = toolchain.find_torch()
    if not {"sdist"} & set(sys.argv):
        config.choose(users_torch)  # A wrong arch or a missing compiler fails here, before anything is downloaded.
    setup(
        ext_modules=[Extension("vllm_rocm._rocm_C", []), Extension("vllm_rocm._plan", [])],
        cmdclass={"build_ext": CMakeBuild},
        # Any torch's headers will do for the stable ABI, so an isolated build fetches one only if it sees none.
        setup_requires=["torch>=2.10"] if users_torch is None and "egg_info" in sys.argv else [],
    )
except BuildError as error:
    sys.exit(f"vllm_rocm: {error}")
