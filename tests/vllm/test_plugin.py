"""What the entry point takes over, what it says, and that it never stops the server."""

import json
import re

import pytest
import torch

pytest.importorskip("vllm")

from vllm import envs
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.layers import layernorm
from vllm.model_executor.layers import utils as layers
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from tests.ops.test_raw import build_foreign_library
from tests.support import ROOT, run_python
from vllm_rocm._runtime import cards, tuning
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import plugin, policy

EVERYTHING = "INFO vllm_rocm took over linear, norms, int4, attention (with --attention-backend CUSTOM): "
one_card = pytest.mark.parametrize("card", ["gfx1030"], indirect=True)


def test_the_default_depends_on_the_card(card, start):
    (line,) = start()
    assert card.arch.id in line
    assert line.startswith(EVERYTHING) == bool(op_registry_oot) == card.is_gfx10
    assert ("until `vllm-rocm tune`" in line) != card.is_gfx10


@pytest.mark.parametrize("card", ["gfx1151", "gfx942"], indirect=True)
def test_a_tuned_card_gets_ours(card, start):
    tuning.save(cards.simulation.card, {tuning.call_key("float16", 1, 64, 64): "torch"})
    assert start() == [f"{EVERYTHING}`vllm-rocm tune` has measured this {card.arch.id}."]


@pytest.mark.parametrize("card", ["gfx1250"], indirect=True)
def test_machine_code_that_never_ran_takes_nothing_even_when_tuned(card, start):
    tuning.save(cards.simulation.card, {tuning.call_key("float16", 1, 64, 64): "torch"})
    (line,) = start()
    assert line.startswith("INFO vllm_rocm took over nothing: our machine code for gfx1250 has never run")
    assert not op_registry_oot and not envs.environment_variables["VLLM_ROCM_PLUGIN"]()


@pytest.mark.parametrize("card", ["gfx1250"], indirect=True)
def test_machine_code_that_never_ran_can_be_asked_for(card, start):
    assert start("all") == [f"{EVERYTHING}VLLM_ROCM_PLUGIN asks for it on gfx1250."]


@one_card
def test_off(start):
    assert start("OFF") == ["INFO vllm_rocm took over nothing: VLLM_ROCM_PLUGIN=OFF."]
    assert not op_registry_oot and not AttentionBackendEnum.CUSTOM.is_overridden()


def test_a_list_picks_families_and_a_typo_is_named(card, start):
    warning, line = start("norms, liner")
    assert warning.startswith("WARNING vllm_rocm ignores liner in VLLM_ROCM_PLUGIN")
    assert line == f"INFO vllm_rocm took over norms: VLLM_ROCM_PLUGIN asks for it on {card.arch.id}."
    assert not AttentionBackendEnum.CUSTOM.is_overridden()


@one_card
def test_running_twice_changes_nothing(start):
    start()
    assert len(start()) == 1


@one_card
def test_vllm_knows_the_variable_and_keys_its_compiled_graphs_by_it(start, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_WERROR", "1")  # Left over from the build.
    start("int4")
    current_platform.validate_environ(hard_fail=True)
    assert envs.compile_factors()["VLLM_ROCM_PLUGIN"] == "int4"


@one_card
def test_one_card_outside_the_build_stops_every_takeover(start, monkeypatch):
    def visible_cards():
        raise UnsupportedError("not built for gfx1103")

    monkeypatch.setattr(policy, "visible_cards", visible_cards)
    assert start("all") == ["INFO vllm_rocm took over nothing: not built for gfx1103."]
    assert not op_registry_oot


@one_card
def test_the_cards_are_left_alone_until_the_process_starts_the_gpu(start, monkeypatch):
    card = cards.simulation.card
    waiting = []
    touched = []
    monkeypatch.setattr(cards.simulation, "card", None)
    monkeypatch.setattr(torch.cuda, "_queued_calls", waiting)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: touched.append("count") or 1)
    monkeypatch.setattr(policy, "gpu", lambda index: touched.append(index) or card)
    logged = start()
    assert not logged and not touched and AttentionBackendEnum.CUSTOM.is_overridden()
    for call, _ in waiting:
        call()
    assert len(logged) == 1 and logged[0].startswith(EVERYTHING)


CHANGES = {
    "linear": lambda patch: patch.delattr(layers, "rocm_unquantized_gemm_impl"),
    "norms": lambda patch: patch.setattr(layernorm.GemmaRMSNorm, "__init__", lambda self, hidden_size, eps, bias: None),
    "int4": lambda patch: patch.setattr(MPLinearKernel, "apply_weights", lambda self, layer, x, scale, bias: None),
    "attention": lambda patch: patch.setattr(TritonAttentionImpl, "forward", lambda self, layer, query: None),
}


@one_card
@pytest.mark.parametrize("family", CHANGES)
def test_a_changed_hook_costs_only_its_own_family(start, monkeypatch, family):
    CHANGES[family](monkeypatch)
    warning, _ = start()
    assert warning.startswith(f"WARNING vllm_rocm skips {family}, ")
    assert {words.split()[0] for words in plugin._taken} == set(CHANGES) - {family}


@one_card
def test_another_plugins_backend_is_kept(start):
    register_backend(AttentionBackendEnum.CUSTOM, "other.Backend")
    assert "another plugin" in start()[0]
    assert AttentionBackendEnum.CUSTOM.get_path() == "other.Backend"


BESIDE_VLLMS_LIBRARY = """
import json, logging, sys, torch
from unittest import mock
from tests.vllm.rocm_platform import pretend

logging.basicConfig(level=logging.INFO)
folder, arch, first = sys.argv[1:]
load_theirs = lambda: torch.ops.load_library(folder + "/_rocm_C.abi3.so")
if first == "vllm":
    pretend(arch), load_theirs()
    import vllm_rocm
else:
    # PyPI's vLLM has no _rocm_C, so its folder is given the one that a ROCm build has.
    with mock.patch("importlib.util.find_spec", return_value=mock.Mock(submodule_search_locations=[folder])):
        import vllm_rocm
    pretend(arch), load_theirs()

from vllm import _custom_ops, plugins
w = torch.ones(4, 8, dtype=torch.float16)
was_theirs = _custom_ops.LLMM1(w, w[:1], 4) is w
sys.path.append(folder)
plugins.load_general_plugins()
y = _custom_ops.LLMM1(w, w[:1], 4)
has_wvsplitk = torch._C._dispatch_has_kernel_for_dispatch_key("_rocm_C::wvSplitK", "CUDA")
print(json.dumps([was_theirs, "theirs" if y is w else y.tolist(), has_wvsplitk]))
"""


@pytest.fixture(scope="module")
def foreign_folder(tmp_path_factory):
    """Also holds pyproject.toml's entry point, so that the test does not depend on when this checkout was installed."""
    folder = build_foreign_library(tmp_path_factory.mktemp("rocm_build")).parent
    (target,) = re.findall(r'"vllm.general_plugins"\]\n\w+ = "(.*)"', (ROOT / "pyproject.toml").read_text())
    (installed := folder / "checkout-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: checkout\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[vllm.general_plugins]\nvllm_rocm = {target}\n")
    return folder


@pytest.mark.parametrize(
    ("arch", "first", "llmm1", "has_wvsplitk"),
    [
        ("gfx1030", "vllm", [[8] * 4], True),
        ("gfx1151", "vllm_rocm", [[8] * 4], False),
        ("gfx942", "vllm_rocm", "theirs", False),
    ],
)
def test_both_import_orders_beside_vllms_library(foreign_folder, arch, first, llmm1, has_wvsplitk):
    done = run_python(BESIDE_VLLMS_LIBRARY, foreign_folder, arch, first, VLLM_ROCM_SIMULATE=arch, VLLM_ROCM_PLUGIN="")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [True, llmm1, has_wvsplitk]
    said = done.stdout + done.stderr
    assert said.count("vllm_rocm took over linear") == 1 and "vllm_rocm skips" not in said


def test_an_op_with_another_schema_keeps_its_kernel():
    code = """
import torch
theirs = torch.library.Library("_rocm_C", "FRAGMENT")
theirs.define("LLMM1(Tensor in_a, Tensor in_b) -> Tensor")
theirs.impl("LLMM1", lambda a, b: a + b, "CPU")
theirs.define("wvSplitK(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor")
from vllm_rocm._vllm import policy, raw_ops
raw_ops.prepare()
print(raw_ops.take_over(policy.Policy((), True, "")), torch.ops._rocm_C.LLMM1(torch.ones(1), torch.ones(1)).item())
"""
    done = run_python(code)
    assert done.stdout == "ops (wvSplitK) 2.0\n", done.stderr
    assert "skips _rocm_C::LLMM1, whose schema is (Tensor in_a, Tensor in_b) -> Tensor" in done.stderr
