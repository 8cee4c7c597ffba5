"""usage: .venv/bin/python -m tools.tiers.vllm_env [PYTEST ARGUMENT ...]

Runs tests/vllm against the real vLLM. It pins other versions of transformers and compressed-tensors than the rest of
the tests use, so it gets an environment of its own.
VLLM_RELEASE names another release than the one that the plugin is written for. Every test runs on any later one.
"""

import os
import re
import subprocess
import sys
from importlib import metadata

from tools.build.archs import ROOT
from tools.tiers.environments import Environment

RELEASE = os.environ.pop("VLLM_RELEASE", "") or "0.36.0"  # vLLM would object to a variable that it does not know.
VLLM = f"vllm=={RELEASE}"
GGUF_PLUGIN = "vllm-gguf-plugin==0.0.5"
# PyPI's vLLM is the NVIDIA build. Its engine needs none of these, and each would bring another torch or CUDA libraries.
LEFT_OUT = re.compile(
    r"torch|nvidia|cuda|nvtx|pynvvideocodec|flashinfer|tilelang|fastsafetensors|instanttensor"
    r"|quack-kernels|tokenspeed-mla|humming-kernels",
    re.IGNORECASE,
)


def install(environment: Environment) -> None:
    environment.pip_install("--no-deps", "--ignore-installed", VLLM, GGUF_PLUGIN)
    (vllm,) = metadata.distributions(name="vllm", path=[str(environment.site)])
    environment.install(*(line for line in vllm.requires or () if "extra ==" not in line and not LEFT_OUT.match(line)))


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):
        sys.exit(f"{VLLM} needs Python 3.11 or later.")
    if not re.fullmatch(r"\d[\w.]*", RELEASE):
        sys.exit(f"VLLM_RELEASE is {RELEASE!r}; expected a version such as 0.36.0.")
    environment = Environment(f"vllm-{RELEASE}")
    environment.provide([VLLM, GGUF_PLUGIN], lambda: install(environment))
    # The install compiles no bytecode, since little of it runs. The first process must cache that for the others.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The tests skip themselves without vLLM, and here that must not pass for success.
    if subprocess.run([environment.python, "-c", "import vllm"], cwd=ROOT, check=False).returncode:
        sys.exit(f"vLLM does not import. Delete {environment.folder} to install it afresh.")
    # A name that a new release has removed must not hide its other breaks.
    command = [
        str(environment.python),
        "-m",
        "pytest",
        "-q",
        "--continue-on-collection-errors",
        "tests/vllm",
        *arguments,
    ]
    return subprocess.run(command, cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
