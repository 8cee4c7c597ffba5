"""Each way of installing, into a fresh environment outside the checkout that sees this one's torch."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
from filelock import FileLock

from tests.support import ROOT

pytestmark = pytest.mark.slow
ENVIRONMENT = {**os.environ, "VLLM_ROCM_TARGET": "sim"}


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE, text=True).stdout


def fresh_python(folder):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    # A plain path in a .pth adds the packages there, but runs none of their own .pth files, such as our editable one.
    next(folder.glob("venv/lib/*/site-packages")).joinpath("outer.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "venv/bin/python"
    run(python, "-m", "pip", "install", "-q", "setuptools>=70.1", cwd=folder)
    return python


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    script = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    # setuptools stages the files inside the checkout, which all workers share.
    with FileLock(tmp_path_factory.getbasetemp().parent / "sdist.lock"):
        run(sys.executable, "-c", script, cwd=ROOT)
    return {"sdist": next(folder.glob("*.tar.gz")), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize(
    ("source", "isolated", "as_wheel"),
    [("sdist", True, False), ("sdist", False, True), ("git", True, False), ("git", False, False)],
)
def test_generate_runs_after(tmp_path, sources, source, isolated, as_wheel):
    python = fresh_python(tmp_path)
    pip = (python, "-m", "pip", "-q")
    package = (*([] if isolated else ["--no-build-isolation"]), sources[source])
    torch_before = run(python, "-c", "import torch; print(torch.__file__)", cwd=tmp_path)
    if as_wheel:
        run(*pip, "wheel", "--no-deps", *package, cwd=tmp_path)
        package = (next(tmp_path.glob("*.whl")),)
    run(*pip, "install", *package, cwd=tmp_path)
    assert run(python, "-c", "import torch; print(torch.__file__)", cwd=tmp_path) == torch_before
    assert run(python, "-c", "import vllm_rocm; print(vllm_rocm.__file__)", cwd=tmp_path).startswith(str(tmp_path))
    report = run(
        python.with_name("vllm-rocm"),
        "generate",
        "--simulate",
        "gfx1030",
        "--max-new-tokens",
        "2",
        "--json",
        cwd=tmp_path,
    )
    assert json.loads(report)["runs"][0]["decode_calls"]["fused_linear"] == 4 * 30 + 1  # The layers and the head.
