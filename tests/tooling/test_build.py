import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tools.build import BuildError, archs, cmake, config, toolchain
from vllm_rocm._runtime.cards import ARCHS

VLLM_IMAGE = "gfx90a;gfx942;gfx950;gfx1100;gfx1101;gfx1200;gfx1201;gfx1150;gfx1151"

# An empty gfx1250 kernel from ROCm 10, and from clang 22.
WITH_OPENING = bytes.fromhex("004017ee 00000400 00000000 0000007e 410680b9 01000000 0000b0bf")
WITHOUT_OPENING = bytes.fromhex("410680b9 01000000 0000b0bf")


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def fake_rocm(root, unknown="none", code=WITH_OPENING):
    """A ROCm whose clang knows every arch but `unknown`, and writes `code` whatever it compiles."""
    (root / "include/hip").mkdir(parents=True)
    (root / "include/hip/hip_runtime_api.h").touch()
    (root / "code").write_bytes(code)
    body = f"""for last; do :; done
case "$*" in
  -dumpversion) echo 22.0.0;;
  *-mcpu={unknown}*) exit 1;;
  *" -o "*) /bin/cp '{root}/code' "$last";;
esac"""
    write_program(root / "lib/llvm/bin/clang++", body)
    return toolchain.Toolchain(root / "lib/llvm/bin/clang++", root)


class Machine:
    """It starts with a CPU torch, and no variables, cards or ROCm."""

    def __init__(self, folder):
        self.folder = folder
        self.cpu_torch = toolchain.Torch(folder / "site/torch", is_rocm=False)
        self.rocm_torch = toolchain.Torch(folder / "site/torch", is_rocm=True)
        self.torch_sees()

    def install_sdk(self, **options):
        return fake_rocm(self.folder / "site/_rocm_sdk_core", **options)

    def driver_lists(self, *versions):
        for node, version in enumerate((0, *versions)):
            (self.folder / f"kfd/{node}").mkdir(parents=True)
            (self.folder / f"kfd/{node}/properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")

    def torch_sees(self, *names):
        self.rocm_torch.folder.mkdir(parents=True, exist_ok=True)
        (self.rocm_torch.folder / "__init__.py").write_text(f"""
from types import SimpleNamespace
cards = [SimpleNamespace(gcnArchName=name) for name in {names!r}]
cuda = SimpleNamespace(device_count=cards.__len__, get_device_properties=cards.__getitem__)
""")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    for name in ("VLLM_ROCM_TARGET", "PYTORCH_ROCM_ARCH", "HSA_OVERRIDE_GFX_VERSION", "HIP_CLANG_PATH", "HIP_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("ROCM_PATH", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(toolchain, "SYSTEM_ROCM", tmp_path / "opt")
    monkeypatch.setattr(archs, "KFD_NODES", tmp_path / "kfd")
    return Machine(tmp_path)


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


def test_the_default_is_the_machines_cards(machine, monkeypatch):
    machine.install_sdk()
    assert config.choose(machine.cpu_torch).target == "sim"
    machine.driver_lists(90010, 100300, 90012)
    chosen = config.choose(machine.cpu_torch)
    assert chosen.archs == ("gfx90a", "gfx1030")
    assert chosen.notices == ("This machine's gfx90c was left out: vllm_rocm has no kernels for it.",)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert "gfx1100" in config.choose(machine.cpu_torch).archs


def test_with_no_card_in_sight_every_documented_card_is_built(machine):
    machine.install_sdk()
    table = (ROOT / "docs/install.md").read_text().partition("## Your card")[2].partition("##")[0]
    documented = set(re.findall(r"gfx\w+", table))
    assert {"gfx1101", "gfx1102", "gfx1150", "gfx1200"} <= documented <= set(config.choose(machine.rocm_torch).archs)


def test_without_a_topology_torch_names_the_cards(machine):
    machine.install_sdk()
    machine.torch_sees("gfx1101", "gfx942:sramecc+:xnack-")
    assert config.choose(machine.rocm_torch).archs == ("gfx1101", "gfx942")


def test_without_a_topology_or_a_rocm_torch_rocminfo_names_the_cards(machine):
    machine.install_sdk()
    listing = "  Name:   AMD Ryzen 9\n  Name:   gfx1200  \n      Name:   amdgcn-amd-amdhsa--gfx12-generic"
    write_program(machine.folder / "bin/rocminfo", f"echo '{listing}'")
    chosen = config.choose(machine.cpu_torch)
    assert (chosen.target, chosen.archs) == ("hip", ("gfx1200",))


def test_the_rocm_beside_torch_wins_over_the_systems_but_not_over_a_named_one(machine, monkeypatch):
    system = fake_rocm(toolchain.SYSTEM_ROCM)
    write_program(machine.folder / "bin/rocm-sdk", "exit 1")  # As it does without rocm[devel].
    assert config.choose(machine.rocm_torch).toolchain == system
    sdk = machine.install_sdk(code=WITHOUT_OPENING)
    assert config.choose(machine.rocm_torch).toolchain == sdk
    monkeypatch.setenv("ROCM_PATH", str(system.root))
    assert config.choose(machine.rocm_torch).toolchain == system


def test_a_later_compiler_serves_a_card_that_the_first_does_not_know(machine):
    machine.install_sdk(unknown="gfx950")
    system = fake_rocm(toolchain.SYSTEM_ROCM)
    machine.driver_lists(90500)
    chosen = config.choose(machine.rocm_torch)
    assert (chosen.archs, chosen.toolchain) == (("gfx950",), system)
    assert f"used {system.compiler}, because" in chosen.notices[0] and "_rocm_sdk_core" in chosen.notices[0]


def test_a_mistyped_rocm_path_gives_a_notice(machine, monkeypatch):
    machine.install_sdk()
    monkeypatch.setenv("ROCM_PATH", "/no/such/rocm")
    (notice,) = config.choose(machine.rocm_torch).notices
    assert "/no/such/rocm has no clang" in notice


def test_a_named_compiler_brings_its_own_headers(machine, monkeypatch):
    machine.install_sdk()
    other = fake_rocm(machine.folder / "rocm-7.2")
    monkeypatch.setenv("HIP_CLANG_PATH", str(other.compiler.parent))
    assert config.choose(machine.rocm_torch).toolchain == other


def test_an_inherited_list_gains_the_machines_card_and_loses_what_cannot_be_built(machine, monkeypatch):
    machine.install_sdk(unknown="gfx950")
    machine.driver_lists(100300)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", f"gfx900;{VLLM_IMAGE}")
    chosen = config.choose(machine.rocm_torch)
    assert set(chosen.archs) == {*VLLM_IMAGE.split(";"), "gfx1030"} - {"gfx950"}
    unknown, added, left_out = chosen.notices
    assert "named 'gfx900'" in unknown and "this machine's gfx1030" in added
    assert left_out.startswith("gfx950 was left out") and "does not know it" in left_out


def test_gfx1250_is_left_out_without_its_opening_sequence(machine, monkeypatch):
    sdk = machine.install_sdk(code=WITHOUT_OPENING)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942;gfx1250")
    chosen = config.choose(machine.rocm_torch)
    assert chosen.archs == ("gfx942",) and "gfx1250 was left out" in chosen.notices[0]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx1250")
    with pytest.raises(BuildError, match="No arch is left to build. gfx1250 was left out: .* omits the sequence"):
        config.choose(machine.rocm_torch)
    (sdk.root / "code").write_bytes(WITH_OPENING)
    assert config.choose(machine.rocm_torch) == config.Config("hip", ("gfx1250",), sdk)


def test_early_failures_say_what_to_do(machine, monkeypatch):
    machine.driver_lists(100100)
    with pytest.raises(BuildError, match="no kernels for this machine's gfx1010.*VLLM_ROCM_TARGET=sim"):
        config.choose(machine.cpu_torch)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
    with pytest.raises(BuildError, match="Found no clang.*apt install"):
        config.choose(machine.cpu_torch)
    monkeypatch.setenv("VLLM_ROCM_TARGET", "rocm")
    with pytest.raises(BuildError, match="is not one of hip"):
        config.choose(machine.cpu_torch)


def test_setup_stops_at_a_list_with_no_usable_arch(machine, monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx900;gfx9999")
    done = subprocess.run([sys.executable, "setup.py", "--name"], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "for: ['gfx900', 'gfx9999']" in done.stderr and "Traceback" not in done.stderr


def test_any_notice_survives_the_way_into_the_library(tmp_path):
    notices = ['"); exit(3); //', "back\\slash\nnew line ??/ \N{SNOWMAN}"]
    cmake.write_record(config.Config("sim", notices=tuple(notices)), tmp_path / "record.h")
    source = '#include <cstdio>\n#include "record.h"\nint main() { std::puts(VLLM_ROCM_BUILD_RECORD); }'
    subprocess.run(["c++", "-std=c++20", "-w", "-xc++", "-"], input=source, text=True, cwd=tmp_path, check=True)
    assert json.loads(subprocess.check_output(tmp_path / "a.out"))["notices"] == notices


def test_a_chosen_rocms_headers_win_over_the_systems(hip, tmp_path, monkeypatch, capfd):
    root = tmp_path / "a rocm"
    (root / "include/hip").mkdir(parents=True)
    (root / "include/hip/hip_runtime_api.h").write_text("#error the chosen header\n#include <stop/here>\n")
    monkeypatch.setattr(cmake, "BUILDS", tmp_path)
    chosen = config.Config("hip", ("gfx1030",), toolchain.Toolchain(hip.compiler, root))
    with pytest.raises(BuildError):
        cmake.build(chosen, None, ["kernels/bandwidth_launch.gfx1030"])
    assert "error: the chosen header" in capfd.readouterr().out
