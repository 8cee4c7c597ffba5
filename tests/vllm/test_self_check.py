"""A fault is planted in each family's kernel, which must then stay vLLM's."""

import functools

import pytest
import torch

pytest.importorskip("vllm")

from tests.vllm import test_attention, test_experts, test_float_weights, test_int4, test_linear, test_norms
from tests.vllm.marks import one_card
from vllm_rocm._ops import OPS
from vllm_rocm._vllm import self_check
from vllm_rocm._vllm.policy import FAMILIES

pytestmark = [one_card, pytest.mark.usefixtures("config")]
HALF = torch.float16


@pytest.fixture
def plant(monkeypatch):
    """Makes one of a family's ops lose half of each sum, or do what `fault` says."""
    # The other tests keep their cached results.
    monkeypatch.setattr(self_check, "_fault", functools.cache(self_check._fault.__wrapped__))
    monkeypatch.setattr(self_check, "_passes", functools.cache(self_check._passes.__wrapped__))

    def run(family, fault=None, index=-1):
        (op,) = (op for op in OPS if op.name == self_check._OPS[family][index])
        launch = op.launch

        def halved(decision, *arguments):
            result = launch(decision, *arguments)
            outputs = *(result if isinstance(result, tuple) else [result]), *(arguments[i] for i in op.output_positions)
            next(output for output in outputs if output is not None).mul_(0.5)
            return result

        monkeypatch.setitem(vars(op), "launch", fault or halved)

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_a_wrong_kernel_is_found_once_and_a_report_is_asked_for(card, plant, logged, family):
    plant(family)
    assert self_check.why_not(family, HALF) and self_check.why_not(family, HALF)
    (warning,) = logged
    assert warning.startswith(f"WARNING vllm_rocm leaves {family} to vLLM") and "WRONG" in warning
    assert "Please report it" in warning


def test_deltanet_checks_the_norm_that_follows_a_prompt(card, plant, logged):
    plant("norms", index=0)
    assert self_check.why_not("deltanet", HALF)


def test_a_launch_that_fails_is_a_mismatch_too(card, plant, logged):
    def fail(*_):
        raise RuntimeError("invalid device function")

    plant("norms", fail)
    assert self_check.why_not("norms", HALF) and "invalid device function" in logged[0]


def test_the_check_leaves_the_seed_and_vllms_defaults_alone(card, plant):
    seed = torch.get_rng_state()
    with torch.device("meta"), test_float_weights.set_default_torch_dtype(torch.bfloat16):
        assert self_check.why_not("routing", HALF) is None
        assert torch.empty(1).is_meta and torch.get_default_dtype() == torch.bfloat16
    assert torch.equal(torch.get_rng_state(), seed)


LAYERS = {
    "linear": lambda card, config: test_linear.loaded(card, 16, 64),
    "norms": lambda card, config: test_norms.built(test_norms.RMSNorm, HALF),
    "int4": lambda card, config: test_int4.loaded("gptq", test_int4.checkpoint("gptq", HALF), torch.zeros(96).half()),
    "fp8": lambda card, config: test_float_weights.loaded(config, "fp8_block")[0],
    "experts": lambda card, config: test_experts.built(),
    "attention": lambda card, config: test_attention.layer_for(
        config, "CUSTOM", test_attention.Batch(card, test_attention.LENGTHS, head=64, dtype=HALF)
    ),
}


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize("family", LAYERS)
def test_a_layer_is_then_vllms(card, start, config, load, request, monkeypatch, family, is_wrong):
    monkeypatch.setenv("VLLM_ROCM_FP8_PADDING", "0")  # That needs a GPU.
    config.compilation_config.custom_ops = ["all"]
    if is_wrong:
        request.getfixturevalue("plant")(family)
    start(family)
    assert ("took over nothing" in load(LAYERS[family](card, config))[-1]) == is_wrong
