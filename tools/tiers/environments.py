"""A virtual environment under build/, for a library that pins other versions than the rest of the tests use.

It borrows the caller's torch and pytest, and this checkout.
"""

import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from tools.build.archs import ROOT


class Environment:
    def __init__(self, name: str) -> None:
        self.folder = ROOT / "build" / name
        self.python = self.folder / "bin/python"
        self._torch = f"torch=={metadata.version('torch')}"

    @property
    def site(self) -> Path:
        return next(self.folder.glob("lib/python*/site-packages"))

    def provide(self, packages: Sequence[str], install: Callable[[], None]) -> None:
        """Makes it afresh and calls `install`, unless it holds these packages already."""
        torch_folder = metadata.distribution("torch").locate_file("")
        borrowed = dict.fromkeys([str(ROOT), sysconfig.get_path("purelib"), str(torch_folder)])
        stamp = self.folder / "installed"
        wanted = "\n".join([*packages, self._torch, *borrowed])
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"Installing {', '.join(packages)}. The first time takes a few minutes.", flush=True)
        venv.create(self.folder, clear=True, symlinks=True, with_pip=True)
        (self.site / "borrowed.pth").write_text("".join(f"{folder}\n" for folder in borrowed))
        install()
        stamp.write_text(wanted)

    def install(self, *requirements: str) -> None:
        # Naming the borrowed torch makes pip stop, rather than fetch another, if a requirement disagrees with it.
        self.pip_install("--no-warn-conflicts", self._torch, *requirements)

    def pip_install(self, *arguments: str) -> None:
        command = [str(self.python), "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
        if subprocess.run(command, check=False).returncode:
            sys.exit(f"Could not install into {self.folder}; pip's message is above.")
