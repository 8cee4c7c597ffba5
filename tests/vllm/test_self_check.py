"""A fault is planted in each feature's kernel, which must then stay vLLM's."""

import functools

import pytest
import torch

pytest.importorskip("vllm")

from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.vllm import test_linear
from tests.vllm.features import LAYERS, list_torch_kernels
from tests.vllm.marks import one_card
from vllm_rocm._ops import OPS
from vllm_rocm._vllm import self_check
from vllm_rocm._vllm.policy import FEATURES

pytestmark = [one_card, pytest.mark.usefixtures("config")]
HALF = torch.float16


@pytest.fixture
def plant(monkeypatch, recheck):
    """Makes one of a feature's ops lose half of each sum, or do what `fault` says."""
    monkeypatch.setattr(self_check, "_fault", functools.cache(self_check._fault.__wrapped__))

    def run(feature, fault=None, index=-1):
        name, _, _ = self_check._OPS[feature][index].partition(":")
        (op,) = (op for op in OPS if op.name == name)
        launch = op.launch

        def halved(decision, *arguments):
            result = launch(decision, *arguments)
            outputs = *(result if isinstance(result, tuple) else [result]), *(arguments[i] for i in op.output_positions)
            next(output for output in outputs if output is not None).mul_(0.5)
            return result

        monkeypatch.setitem(vars(op), "launch", fault or halved)

    return run


@pytest.mark.parametrize("feature", FEATURES)
def test_a_wrong_kernel_is_found_once_and_a_report_is_asked_for(card, plant, logged, feature):
    plant(feature)
    assert self_check.why_not(feature, HALF) and self_check.why_not(feature, HALF)
    (warning,) = logged
    assert warning.startswith(f"WARNING vllm_rocm leaves {feature} to vLLM") and "WRONG" in warning
    assert "Please report it" in warning


def test_deltanet_checks_the_norm_that_follows_a_prompt(card, plant, logged):
    plant("norms", index=0)
    assert self_check.why_not("deltanet", HALF)


def test_a_launch_that_fails_is_a_mismatch_too(card, plant, logged):
    def fail(*_):
        raise RuntimeError("invalid device function")

    plant("norms", fail)
    assert self_check.why_not("norms", HALF) and "invalid device function" in logged[0]


def test_the_check_leaves_the_seed_and_vllms_defaults_alone(card, start, plant):
    start("routing")
    seed = torch.get_rng_state()
    with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
        assert self_check.why_not("routing", HALF) is None
        assert torch.empty(1).is_meta and torch.get_default_dtype() == torch.bfloat16
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize("feature", ["norms", "experts", "attention", "latent", "deltanet"])
def test_the_checks_layers_leave_no_trace_in_the_models_config(card, start, config, recheck, feature):
    def traces():
        compilation = config.compilation_config
        names = list(compilation.static_forward_context), list(compilation.static_all_moe_layers)
        counts = dict(compilation.disabled_custom_ops)
        compilation.static_forward_context.clear(), compilation.static_all_moe_layers.clear()
        compilation.disabled_custom_ops.clear()
        return names, counts, config.model_config.max_model_len, config.cache_config.enable_prefix_caching

    start(feature)
    LAYERS[feature](card, config)
    with_the_check = traces()
    LAYERS[feature](card, config)
    assert with_the_check == traces()


def test_a_check_that_is_first_needed_in_a_forward_pass_has_the_engines_config(card, start, config, load, recheck):
    start("linear")
    layer = test_linear.loaded(card, 16, 64)
    load()
    with set_current_vllm_config(None):
        assert test_linear.routes(layer, card.ints(2, 64, dtype=HALF)) == ["gemv_f16_rdna2"]


def test_the_model_may_name_backends_that_the_check_does_not(card, start, config, load, recheck):
    config.kernel_config.linear_backend_per_quant = {"fp8_block_w8a8": "triton"}
    config.cache_config.kv_cache_dtype_skip_layers = ["0"]
    config.cache_config.sliding_window_cache_dtype = "fp8_e5m2"
    start()
    assert not self_check.why_not("fp8", HALF, "block", False) and not self_check.why_not("attention", HALF, True)


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize("feature", LAYERS)
def test_a_layer_is_then_vllms(card, start, config, load, request, monkeypatch, feature, is_wrong):
    list_torch_kernels(monkeypatch)
    if is_wrong:
        request.getfixturevalue("plant")(feature)
    start(feature)
    assert ("took over nothing" in load(LAYERS[feature](card, config).layer)[-1]) == is_wrong
