"""usage: .venv/bin/python -m tools.vllm_env [PYTEST ARGUMENT ...]

Runs tests/vllm against the real vLLM. It pins other versions of transformers and compressed-tensors than the rest of
the tests use, so it gets an environment of its own, which borrows the caller's torch and pytest, and this checkout.
VLLM_RELEASE names another release than the one that the plugin is written for. Every test runs on any release.
"""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE = os.environ.pop("VLLM_RELEASE", "") or "0.36.0"  # vLLM would object to a variable that it does not know.
ENVIRONMENT = ROOT / f"build/vllm-{RELEASE}"
PYTHON = ENVIRONMENT / "bin/python"
VLLM = f"vllm=={RELEASE}"
# PyPI's vLLM is the NVIDIA build. Its engine needs none of these, and each would bring another torch or CUDA libraries.
LEFT_OUT = re.compile(
    r"torch|nvidia|cuda|nvtx|pynvvideocodec|flashinfer|tilelang|fastsafetensors|instanttensor"
    r"|quack-kernels|tokenspeed-mla|humming-kernels",
    re.IGNORECASE,
)


def pip_install(*arguments: str) -> None:
    if subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", *arguments], check=False).returncode:
        sys.exit(f"Could not install {VLLM} into {ENVIRONMENT}; pip's message is above.")


def borrowed_folders() -> list[str]:
    torch_folder = metadata.distribution("torch").locate_file("")
    return list(dict.fromkeys([str(ROOT), sysconfig.get_path("purelib"), str(torch_folder)]))


def requirements(site: Path) -> list[str]:
    (vllm,) = metadata.distributions(name="vllm", path=[str(site)])
    return [line for line in vllm.requires or () if "extra ==" not in line and not LEFT_OUT.match(line)]


def install() -> None:
    torch = f"torch=={metadata.version('torch')}"
    stamp = ENVIRONMENT / "installed"
    wanted = "\n".join([VLLM, torch, *borrowed_folders()])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {VLLM}. The first time takes a few minutes and about 3 GB.", flush=True)
    venv.create(ENVIRONMENT, clear=True, symlinks=True, with_pip=True)
    site = next(ENVIRONMENT.glob("lib/python*/site-packages"))
    (site / "borrowed.pth").write_text("".join(f"{folder}\n" for folder in borrowed_folders()))
    pip_install("--no-deps", "--ignore-installed", VLLM)
    # Naming the borrowed torch makes pip stop, rather than fetch another, if a requirement disagrees with it.
    pip_install("--no-warn-conflicts", torch, *requirements(site))
    stamp.write_text(wanted)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):
        sys.exit(f"{VLLM} needs Python 3.11 or later.")
    if not re.fullmatch(r"\d[\w.]*", RELEASE):
        sys.exit(f"VLLM_RELEASE is {RELEASE!r}; expected a version such as 0.36.0.")
    install()
    # The install compiles no bytecode, since little of it runs. The first process must cache that for the others.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The tests skip themselves without vLLM, and here that must not pass for success.
    if subprocess.run([PYTHON, "-c", "import vllm"], cwd=ROOT, check=False).returncode:
        sys.exit(f"vLLM does not import. Delete {ENVIRONMENT} to install it afresh.")
    # A name that a new release has removed must not hide its other breaks.
    command = [str(PYTHON), "-m", "pytest", "-q", "--continue-on-collection-errors", "tests/vllm", *arguments]
    return subprocess.run(command, cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
