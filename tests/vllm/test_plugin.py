"""What the entry point takes over, what it says, and that it never stops the server."""

import copy
import json
import re
import sys
import weakref
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

from vllm import envs
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.layers import layernorm
from vllm.model_executor.layers import utils as layers
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from tests.ops.test_raw import build_foreign_library
from tests.support import ROOT, run_python
from tests.vllm.marks import one_card
from vllm_rocm._runtime import cards, tuning
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import plugin, policy
from vllm_rocm._vllm.policy import FEATURES, FLASH_NEXT

BOTH = "INFO vllm_rocm took over linear (1 layer), norms (2 layers): "


@pytest.fixture
def report(config, load):
    """Loads a small model, and gives the plugin's last line."""
    config.compilation_config.custom_ops = ["all"]

    def run():
        norms = (layernorm.RMSNorm(64, dtype=torch.float16) for _ in range(2))
        return load(ReplicatedLinear(64, 16, params_dtype=torch.float16), *norms)[-1]

    return run


@one_card
def test_nothing_is_logged_before_a_model_is_loaded(start, logged):
    start("liner")
    assert not logged


def test_the_default_depends_on_the_card(card, start, report):
    start()
    line = report()
    assert card.arch.id in line
    assert line.startswith(BOTH if card.is_gfx10 else "INFO vllm_rocm took over linear (1 layer): ")
    assert ("vLLM keeps its hand-written kernels" in line) != card.is_gfx10


def test_every_feature_fits_this_release(start, load):
    start()
    assert not [line for line in load() if "skips" in line]
    assert set(plugin._state.features) == set(FEATURES) - set(FLASH_NEXT)


@pytest.mark.parametrize("card", ["gfx1151", "gfx942"], indirect=True)
def test_a_tuned_plan_hands_over_none_of_vllms_kernels(card, start, report):
    tuning.save(cards.simulation.card, {tuning.call_key("float16", 1, 64, 64): "torch"})
    start()
    assert report().startswith("INFO vllm_rocm took over linear (1 layer): vLLM keeps")


@pytest.mark.parametrize("card", ["gfx1250"], indirect=True)
def test_machine_code_that_never_ran_takes_nothing(card, start, report):
    start()
    assert report().startswith("INFO vllm_rocm took over nothing: our machine code for gfx1250 has never run")
    assert not envs.environment_variables["VLLM_ROCM_PLUGIN"]()


@pytest.mark.parametrize("card", ["gfx1250"], indirect=True)
def test_machine_code_that_never_ran_can_be_asked_for(card, start, report):
    start("all")
    assert report() == f"{BOTH}VLLM_ROCM_PLUGIN asks for it on gfx1250."


@one_card
def test_off(start, report):
    start("OFF")
    assert report() == "INFO vllm_rocm took over nothing: VLLM_ROCM_PLUGIN=OFF."
    assert not AttentionBackendEnum.CUSTOM.is_overridden()


def test_a_list_picks_features_and_a_typo_is_named(card, start, report, logged):
    start("norms, liner")
    assert report() == f"INFO vllm_rocm took over norms (2 layers): VLLM_ROCM_PLUGIN asks for it on {card.arch.id}."
    assert logged[0].startswith("WARNING vllm_rocm ignores liner in VLLM_ROCM_PLUGIN")
    assert not AttentionBackendEnum.CUSTOM.is_overridden()


@one_card
def test_running_twice_changes_nothing(start, report, logged):
    start("linear, norms, attention")
    start("linear, norms, attention")
    assert report().startswith(BOTH) and len(logged) == 1


@one_card
def test_vllm_knows_the_variable_and_keys_its_compiled_graphs_by_our_layers(start, report, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_WERROR", "1")  # Left over from the build.
    start("norms, int4")
    current_platform.validate_environ(hard_fail=True)
    report()
    assert envs.compile_factors()["VLLM_ROCM_PLUGIN"] == "norms 1, norms 2"


@one_card
def test_one_card_outside_the_build_stops_every_takeover(start, report, monkeypatch):
    def visible_cards():
        raise UnsupportedError("not built for gfx1103")

    monkeypatch.setattr(policy, "visible_cards", visible_cards)
    start("all")
    assert report() == "INFO vllm_rocm took over nothing: not built for gfx1103."


@one_card
def test_the_cards_are_left_alone_until_the_process_starts_the_gpu(start, report, monkeypatch):
    card = cards.simulation.card
    waiting = []
    touched = []
    with monkeypatch.context() as patch:
        patch.setattr(cards.simulation, "card", None)
        patch.setattr(torch.cuda, "_queued_calls", waiting)
        patch.setattr(torch.cuda, "device_count", lambda: touched.append("count") or 1)
        patch.setattr(policy, "gpu", lambda index: touched.append(index) or card)
        start()
        assert not touched and AttentionBackendEnum.CUSTOM.is_overridden()
        for call, _ in waiting:
            call()
    assert "linear" in plugin._state.features and "ops" not in plugin._state.features
    assert report().startswith(BOTH) and "ops" in plugin._state.features


@one_card
def test_a_model_that_fails_to_load_still_shows_the_warnings(start, config, logged):
    start("liner")
    with pytest.raises(ZeroDivisionError):
        plugin._watched(lambda vllm_config, model_config: 1 / 0)(config, None)
    assert "ignores liner" in logged[0]


def test_no_amd_card_is_taken_for_blackwell(card, start):
    assert current_platform.is_device_capability_family(100) == card.is_gfx10
    start()
    assert not current_platform.is_device_capability_family(100) and not current_platform.is_device_capability(103)
    assert current_platform.has_device_capability(90)


@one_card
def test_the_warm_up_needs_no_cutlass_on_a_v620(start, monkeypatch):
    from vllm.model_executor.warmup import kernel_warmup

    worker = mock.MagicMock(device="cpu")
    worker.vllm_config.cache_config.enable_prefix_caching = False
    worker.vllm_config.kernel_config.enable_cutedsl_warmup = False
    for name in ("replayssm_lifecycle", "kimi_k3_triton", "watermark_sample", "qwen4_exp_qsa_triton", "qwen_vl_triton"):
        monkeypatch.setattr(kernel_warmup, f"{name}_warmup", lambda _: None)
    with pytest.raises(ModuleNotFoundError, match="cutlass|cuda"):
        kernel_warmup.kernel_warmup(worker, process_local_only=True)
    start()
    kernel_warmup.kernel_warmup(worker, process_local_only=True)


CHANGES = {
    "linear": lambda patch: patch.delattr(layers, "rocm_unquantized_gemm_impl"),
    "norms": lambda patch: patch.setattr(layernorm.GemmaRMSNorm, "__init__", lambda self, hidden_size, eps, bias: None),
    "int4": lambda patch: patch.setattr(MPLinearKernel, "apply_weights", lambda self, layer, x, scale, bias: None),
    "attention": lambda patch: patch.setattr(TritonAttentionImpl, "forward", lambda self, layer, query: None),
}


@one_card
@pytest.mark.parametrize("feature", CHANGES)
def test_a_changed_hook_costs_only_its_own_feature(start, load, monkeypatch, feature):
    CHANGES[feature](monkeypatch)
    start(" ".join(CHANGES))
    warning, _ = load()
    assert warning.startswith(f"WARNING vllm_rocm skips {feature}, ")
    assert set(plugin._state.features) == set(CHANGES) - {feature}


@one_card
def test_the_plugin_does_not_keep_a_deleted_engines_config_alive(start, config):
    start()
    engines = copy.copy(config)
    plugin._watched(lambda vllm_config, model_config: torch.nn.Module())(engines, config.model_config)
    alive = weakref.ref(engines)
    del engines
    assert alive() is None


@one_card
def test_a_loader_with_other_parameters_still_loads(start, logged):
    start()
    assert plugin._watched(lambda *, engine: engine)(engine="the model") == "the model"
    assert "KeyError: 'vllm_config'" in logged[0]


@one_card
def test_a_loader_that_a_later_plugin_defines_is_watched_too(start, config, logged):
    start()

    class Loader(BaseModelLoader):
        def load_model(self, vllm_config, model_config):
            return torch.nn.Module()

    Loader.load_model(None, config, config.model_config)
    assert "vllm_rocm took over" in logged[-1]


@one_card
def test_nothing_is_said_of_gguf_without_its_plugin(start, load, monkeypatch):
    monkeypatch.setattr(policy.module_of("gguf"), "_IS_INSTALLED", False)
    monkeypatch.setitem(sys.modules, "vllm_gguf_plugin", None)
    start("gguf")
    (line,) = load()
    assert "took over nothing" in line


@one_card
def test_another_plugins_backend_is_kept(start, load):
    register_backend(AttentionBackendEnum.CUSTOM, "other.Backend")
    start("attention")
    assert "another plugin" in load()[0]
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
from vllm_rocm._vllm import plugin
plugin._watched(lambda vllm_config, model_config: torch.nn.Module())(mock.Mock(), mock.Mock())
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
    assert said.count("vllm_rocm took over") == 1 and ("took over ops" in said) == (llmm1 != "theirs")
    assert "vllm_rocm skips _rocm_C" not in said


A_LATER_LIBRARY = """
import json, logging, torch
from tests.vllm.rocm_platform import pretend

theirs = torch.library.Library("_rocm_C", "FRAGMENT")
INT4 = "Tensor in_a, Tensor in_b, Tensor in_scale, Tensor? in_zero_points, Tensor? in_bias, int CuCount, int group_size"
SCHEMAS = {
    "LLMM1": "Tensor in_a, Tensor in_b, int rows_per_block, float gain=1.0",
    "wvSplitK": "Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount, float gain",
    "wvSplitKrc": "Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount",
    "wvSplitK_int4_g": f"{INT4}, float gain=1.0",
}
for name, arguments in SCHEMAS.items():
    theirs.define(f"{name}({arguments}) -> Tensor")
    theirs.impl(name, lambda a, b, *rest: torch.tensor(float(rest[-1])), "CPU")
pretend("gfx942")
from vllm import _custom_ops
from vllm_rocm._vllm import policy, raw_ops, report

logging.basicConfig(level=logging.INFO)
ops = torch.ops._rocm_C
_custom_ops.wvSplitKrc = lambda x, w, units: ops.wvSplitKrc(2 * x, w, None, units)  # Its kernel would halve the sums.
_custom_ops.wvSplitK_int4_g = lambda w, x, s, units, group, z: ops.wvSplitK_int4_g(w, x, s, z, None, units, group, 2.0)
raw_ops.take_over(policy.Policy(policy.visible_cards(), True, ""))
report.flush()
w = torch.ones(4, 8, dtype=torch.float16)
results = [ops.LLMM1(w, w[:1], 4, *gain).tolist() for gain in ([], [1.0], [3.0])]
print(json.dumps([raw_ops.published, *results, ops.wvSplitK(w, w, None, 1, 5.0).item()]))
"""


def test_each_op_of_a_later_library_is_ours_only_if_it_still_means_the_same():
    done = run_python(A_LATER_LIBRARY, VLLM_ROCM_SIMULATE="gfx942")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [["LLMM1"], [[8] * 4], [[8] * 4], 3, 5]
    said = done.stdout + done.stderr
    assert "skips _rocm_C::wvSplitK," in said and "int CuCount, float gain) -> Tensor, not" in said
    assert "WRONG: for 1 tokens of wvSplitKrc" in said
    assert "wvSplitK_int4_g gets `gain`" in said and "LLMM1 gets `gain`" in said
