import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tools.build import BuildError, archs, config, toolchain
from vllm_rocm._cards import ARCHS

CPU_TORCH, ROCM_TORCH = toolchain.Torch(Path(), is_rocm=False), toolchain.Torch(Path(), is_rocm=True)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """No variables and no cards, until `machine(version, ...)` lists some."""
    for name in ("VLLM_ROCM_TARGET", "PYTORCH_ROCM_ARCH", "HSA_OVERRIDE_GFX_VERSION", "HIP_CLANG_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(archs, "KFD_NODES", tmp_path)
    monkeypatch.setattr(archs, "nvidia_cards", list)

    def add_cards(*versions):
        for node, version in enumerate((0, *versions)):
            (tmp_path / str(node)).mkdir()
            (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")

    return add_cards


@pytest.mark.parametrize(
    "typed",
    [
        "gfx1030;gfx942",
        "gfx1030,gfx942",
        " GFX1030  gfx942:sramecc+:xnack-;",
        '"gfx1030; gfx942:xnack+; gfx942:xnack-"',
    ],
)
def test_the_arch_list_as_users_type_it(typed):
    assert archs.parse(typed) == ["gfx1030", "gfx942"]


def test_the_build_reads_the_same_table_as_the_planners():
    assert archs.known() + archs.known("sm_") == list(ARCHS)


def test_the_default_target(machine, monkeypatch, hip):
    assert config.choose(CPU_TORCH).target == "sim"
    assert "gfx942" in config.choose(ROCM_TORCH).archs
    machine(90010, 100300, 90012)
    assert config.choose(CPU_TORCH).archs == ("gfx90a", "gfx1030")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert "gfx1100" in config.choose(None).archs
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
    assert config.choose(CPU_TORCH) == config.Config("hip", ("gfx942",), hip)


def test_early_failures_say_what_to_do(machine, monkeypatch):
    machine(100100)
    with pytest.raises(BuildError, match="no kernels for this machine's gfx1010.*VLLM_ROCM_TARGET=sim"):
        config.choose(CPU_TORCH)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
    monkeypatch.setattr(toolchain, "_clangs", lambda _: [])
    with pytest.raises(BuildError, match="Found no clang.*apt install"):
        config.choose(CPU_TORCH)
    monkeypatch.setenv("VLLM_ROCM_TARGET", "rocm")
    with pytest.raises(BuildError, match="is not one of hip"):
        config.choose(CPU_TORCH)


def test_setup_stops_at_an_unknown_arch(machine, monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942;gfx9999")
    done = subprocess.run([sys.executable, "setup.py", "--name"], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "names gfx9999" in done.stderr and "Traceback" not in done.stderr
