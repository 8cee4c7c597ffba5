"""The features of Flash-Next, layer by layer. Each one's check compares it with vLLM's own code, or with torch."""

import functools
import sys

import pytest
import torch

pytest.importorskip("vllm", "0.36.0")  # An older one compiles this model, and the features stand aside.

from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import LoRAConfig
from vllm.forward_context import get_forward_context
from vllm.models.qwen4_exp.amd import hyperconnection, model, ple_layer, qsa, qsa_indexer

import vllm_rocm
from tests.vllm.features import HALF, _box
from tests.vllm.marks import one_card
from tests.vllm.planting import Release
from tools.fake_rocm import flash_next as stand_ins
from vllm_rocm._runtime import library
from vllm_rocm._vllm import plugin, probe
from vllm_rocm._vllm.checks.flash_next import hyper, moe_block, sparse
from vllm_rocm._vllm.flash_next import subclasses
from vllm_rocm._vllm.policy import FLASH_NEXT

stand_ins.install()
slow = pytest.mark.slow


def _ngram_layer(box):
    """Its constructor needs a group of ranks for the table, and the feature reads only this."""
    layer = object.__new__(ple_layer.Qwen4ExpPLELayer)
    torch.nn.Module.__init__(layer)
    layer.hidden_size = 64
    return layer


LAYERS = {
    "hyper": functools.partial(hyper.build, streams=4, injects=True),
    "sparse": functools.partial(sparse.build, head=256),
    "ngrams": _ngram_layer,
    "moe_block": moe_block.build,
}


@pytest.fixture
def build(config, start, load):
    """Starts the plugin for Flash-Next, and builds a feature's layer. Gives that, and what has been logged."""

    def run(feature, setting=None):
        start(f"{feature},experts" if setting is None else setting)
        plugin._take_over_late("Qwen4ExpForCausalLM")
        config.cache_config.block_size = 16
        layer = LAYERS[feature](_box(config))
        return layer, load(layer)

    return run


def is_ours(feature, lines):
    return f"{feature} (1 layer)" in lines[-1]


@pytest.mark.parametrize(
    "card", ["gfx1030", pytest.param("gfx1151", marks=slow), pytest.param("gfx942", marks=slow)], indirect=True
)
@pytest.mark.parametrize("feature", FLASH_NEXT)
def test_a_layer_passes_its_check_and_is_ours(build, feature):
    _, lines = build(feature, "norms,hyper" if feature == "hyper" else None)
    assert is_ours(feature, lines) and len(lines) == 1


@one_card
def test_a_connection_takes_two_launches(card, build):
    layer, _ = build("hyper")
    with library.launches() as launches:
        layer.combine_and_mix(*(card.randn(8, width, dtype=HALF) for width in (4 * hyper.HIDDEN, hyper.HIDDEN, 4)))
    assert len(launches) == 2


@one_card
def test_a_graphs_padding_gets_the_shared_expert_alone(card, config, build):
    block, _ = build("moe_block")
    x = card.randn(3, moe_block.SIZE, dtype=HALF)
    with _box(config).step():
        whole = block(x)
        get_forward_context().is_padding = torch.tensor([False, False, True])
        padded = block(x)
    assert torch.equal(padded[:2], whole[:2])
    torch.testing.assert_close(padded[2], block.shared_expert(x)[2], rtol=0.01, atol=0.01)


def _doubled(function, *args, **kwargs):
    result = function(*args, **kwargs)
    return (result[0], 2 * result[1]) if isinstance(result, tuple) else 2 * result


def _at_twice_the_base(function, *args, rope_parameters, **kwargs):
    return function(
        *args, rope_parameters=rope_parameters | {"rope_theta": 2 * rope_parameters["rope_theta"]}, **kwargs
    )


# What a later vLLM might compute otherwise, in code that ours replaces or relies on.
CHANGES = {
    "hyper": (hyperconnection, "hc_silu", _doubled),
    "sparse": (qsa, "get_rope", _at_twice_the_base),
    "ngrams": (ple_layer, "ple_gate", _doubled),
    "moe_block": (model.Qwen4ExpSparseMoeBlock, "forward", _doubled),
}


@slow
@one_card
@pytest.mark.parametrize("feature", FLASH_NEXT)
def test_a_new_formula_is_met_at_start(build, recheck, monkeypatch, feature):
    Release(monkeypatch).wrap(*CHANGES[feature])
    _, lines = build(feature)
    assert lines[0].startswith(f"WARNING vllm_rocm leaves {feature} to vLLM") and "WRONG" in lines[0]
    assert not is_ours(feature, lines)


@slow
@one_card
@pytest.mark.parametrize("their_steps", [(0, 2), (1,)])
def test_a_batch_with_a_new_field_is_vllms_and_shares_our_caches(
    card, config, build, recheck, monkeypatch, their_steps
):
    """The positions are an image's, which differ by axis and from the tokens' places."""
    monkeypatch.setattr(type(config.model_config), "uses_mrope", True)
    sections = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    monkeypatch.setitem(LAYERS, "sparse", functools.partial(sparse.build, head=256, **sections))
    layer, lines = build("sparse")
    box = _box(config)
    x = box.random(3, sparse.LENGTH, sparse.HIDDEN)
    by_place = torch.randint(sparse.LENGTH, (3, sparse.LENGTH))
    layer.register_forward_pre_hook(lambda _, inputs: (by_place[:, inputs[0]], inputs[1]))
    ours = [got for *_, got in sparse.stepped(box, layer, x)]
    our_keys = layer.indexer.compressed_key_cache.kv_cache.flatten(0, 2)

    release = Release(monkeypatch)
    release.add_field(qsa_indexer.QSAIndexerMetadata)
    steps = sparse.stepped(box, layer, x)
    for index, expected in enumerate(ours):
        release.gain = 2.0 if index in their_steps else 1.0
        with vllm_rocm.trace() as calls:
            *_, got = next(steps)
        assert bool(calls) != (index in their_steps)
        # vLLM's kernel rounds to bf16, whatever the model's dtype.
        assert (got - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()
    keys = layer.indexer.compressed_key_cache.kv_cache.flatten(0, 2)
    distances = torch.cdist(keys.float(), our_keys.float()).amin(1)  # The pages are drawn anew.
    assert (distances <= torch.finfo(torch.bfloat16).eps * keys.float().norm(dim=1)).all()
    assert "leaves calls of sparse" in lines[-1]


@one_card
@pytest.mark.parametrize("feature", ["hyper", "sparse", "moe_block"])
def test_lora_stays_vllms(config, build, feature):
    config.lora_config = LoRAConfig()
    _, lines = build(feature)
    assert f"INFO vllm_rocm leaves {feature} to vLLM where LoRA is on." in lines and not is_ours(feature, lines)


@one_card
def test_a_cache_in_fp8_stays_vllms(config, build):
    config.cache_config.cache_dtype = "fp8"
    _, lines = build("sparse")
    assert "a cache is not in the model's dtype" in lines[0] and not is_ours("sparse", lines)


@pytest.mark.parametrize("card", ["gfx942"], indirect=True)
@pytest.mark.parametrize("has_skinny_kernel", [True, pytest.param(False, marks=slow)])
def test_vllm_keeps_the_shared_expert_if_it_has_a_skinny_kernel(build, monkeypatch, has_skinny_kernel):
    monkeypatch.setattr(probe, "kernel_of", lambda *_: "wvSplitK" if has_skinny_kernel else probe.BLAS)
    _, lines = build("moe_block", "")
    assert any("it has a skinny kernel for the shared expert" in line for line in lines) == has_skinny_kernel
    assert is_ours("moe_block", lines) != has_skinny_kernel


@one_card
def test_on_a_vllm_that_compiles_the_model_the_features_stand_aside(build, monkeypatch):
    monkeypatch.setattr(subclasses, "Qwen4ExpModel", type("Qwen4ExpModel", (TorchCompileWithNoGuardsWrapper,), {}))
    _, lines = build("hyper", ",".join(FLASH_NEXT))
    assert sum("Qwen4ExpModel is compiled" in line for line in lines) == len(FLASH_NEXT)
    assert "took over nothing" in lines[-1]


@one_card
def test_on_a_vllm_without_these_layers_the_features_stand_aside(start, load, monkeypatch):
    for name in list(sys.modules):
        if name.startswith("vllm_rocm._vllm.flash_next."):
            monkeypatch.delitem(sys.modules, name)
        elif name.startswith("vllm.models.qwen4_exp"):
            monkeypatch.setitem(sys.modules, name, None)
    start()
    assert not any("skips" in line for line in load())  # Another model never imports them.
    plugin._take_over_late("Qwen4ExpForCausalLM")
    lines = load()
    assert all(any(f"skips {feature}, " in line for line in lines) for feature in FLASH_NEXT)
    assert "experts" in plugin._state.features
