"""vLLM's norm layers against their own `forward_native`."""

import pytest
import torch

pytest.importorskip("vllm")

from vllm.config import CompilationMode
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm, RMSNormGated

import vllm_rocm
from tests.support import each_half, launching
from tests.vllm.marks import one_card
from vllm_rocm._runtime import library

WIDTH = 96


@pytest.fixture(autouse=True)
def _eager(config):
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["none"]  # vLLM's own kernels need a GPU.


OURS = {
    "plain": (RMSNorm, {}, 1, "rms_norm"),
    "weightless": (RMSNorm, {"has_weight": False}, 1, "rms_norm"),
    "add": (RMSNorm, {}, 2, "fused_add_rms_norm"),
    "gemma": (GemmaRMSNorm, {}, 1, "rms_norm"),
    "gemma_add": (GemmaRMSNorm, {}, 2, "fused_add_rms_norm"),
    "silu": (RMSNormGated, {"norm_before_gate": True}, 2, "gated_rms_norm"),
    "sigmoid": (RMSNormGated, {"norm_before_gate": True, "activation": "sigmoid"}, 2, "gated_rms_norm"),
    "ungated": (RMSNormGated, {}, 1, "rms_norm"),
}
THEIRS = {
    "variance_size": (RMSNorm, {"var_hidden_size": 32}, 1),
    "gate_first": (RMSNormGated, {}, 2),
    "groups": (RMSNormGated, {"norm_before_gate": True, "group_size": 32}, 2),
}


def built(kind, dtype, **options):
    layer = kind(WIDTH, eps=1e-2, **options).to(dtype)
    layer.weight.copy_(torch.randn(WIDTH))
    return layer


def assert_close(got, native):
    """vLLM rounds before it multiplies by the weight, and we round the residual sum first."""
    step = torch.finfo((got[0] if isinstance(got, tuple) else got).dtype).eps
    torch.testing.assert_close(got, native, rtol=2 * step, atol=1e-4)


@each_half
@pytest.mark.parametrize("mode", ["all", "none"], ids=["custom_ops", "native"])
def test_each_layer_runs_our_kernel(card, start, config, mode, dtype):
    start("norms")
    config.compilation_config.custom_ops = [mode]
    for kind, options, count, op in OURS.values():
        layer = built(kind, dtype, **options)
        # Views of a wider tensor, as q and k are.
        inputs = [card.randn(3, 2, 2 * WIDTH, dtype=dtype)[..., :WIDTH] for _ in range(count)]
        native = layer.forward_native(*(t.clone() for t in inputs))
        with launching(), vllm_rocm.trace() as calls:
            assert_close(layer(*inputs), native)
        assert [call.op for call in calls] == [op]


@pytest.mark.parametrize("case", THEIRS)
def test_what_we_do_not_compute_stays_vllms(card, start, case):
    start("norms")
    kind, options, count = THEIRS[case]
    layer = built(kind, torch.float16, **options)
    inputs = [card.randn(3, WIDTH, dtype=torch.float16) for _ in range(count)]
    with library.launches() as launches:
        assert torch.equal(layer(*inputs), layer.forward_native(*inputs))
    assert not launches


def test_gemmas_inputs_survive(card, start):
    start("norms")
    inputs = card.randn(2, 3, WIDTH, dtype=torch.float16)
    before = inputs.clone()
    with launching():
        built(GemmaRMSNorm, torch.float16)(*inputs)
    assert torch.equal(inputs, before)


def test_vllms_names_for_the_ops_still_work(card, start, config):
    start("norms")
    config.compilation_config.custom_ops = ["none", "-rms_norm", "+rms_norm_gated"]
    assert built(RMSNormGated, torch.float16).enabled()
    with library.launches() as launches:
        built(RMSNorm, torch.float16)(card.randn(3, WIDTH, dtype=torch.float16))
    assert not launches


@one_card
def test_inductor_keeps_the_norms_that_it_would_fuse(card, start, config, load):
    start("norms")
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    config.compilation_config.backend = "inductor"
    config.compilation_config.custom_ops = ["none", "+rms_norm_gated"]
    plain, gated = (built(kind, torch.float16) for kind in (RMSNorm, RMSNormGated))
    x = card.randn(3, WIDTH, dtype=torch.float16)
    with library.launches() as launches:
        plain(x)
    assert not launches
    with launching():
        gated(x)
    why, taken = load(plain, gated)
    assert "where Inductor fuses them" in why and "took over norms (1 layer)" in taken


@one_card
def test_llamas_subclass_is_ours_and_what_computes_for_itself_is_reported(card, start, load):
    from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareRMSNorm

    class Doubling(RMSNorm):
        def forward_native(self, x):
            return 2 * x

    class Qwen3_5RMSNorm(torch.nn.Module):
        pass

    start("norms")
    llamas, doubling = (built(kind, torch.float16) for kind in (TPAwareRMSNorm, Doubling))
    x = card.randn(3, WIDTH, dtype=torch.float16)
    with launching():
        assert_close(llamas(x), llamas.forward_native(x))
    assert torch.equal(doubling(x), 2 * x)
    *reasons, taken = load(llamas, doubling, Qwen3_5RMSNorm())
    assert [line.split()[-1] for line in reasons] == ["Doubling.", "Qwen3_5RMSNorm."]
    assert "took over norms (1 layer)" in taken


def test_by_default_vllm_keeps_its_hand_written_norm(card, start):
    start()
    layers = [built(kind, torch.float16) for kind in (RMSNorm, GemmaRMSNorm, RMSNormGated)]
    with vllm_rocm.trace() as calls:
        for layer in layers:
            layer(card.randn(3, WIDTH, dtype=torch.float16))
    assert len(calls) == (3 if card.is_gfx10 else 2)


@one_card
@pytest.mark.parametrize("case", ["add", "gemma_add", "silu"])
def test_a_layer_compiles_as_one_graph(card, start, case):
    start()
    kind, options, count, _ = OURS[case]
    layer = built(kind, torch.float16, **options)
    inputs = [card.randn(3, WIDTH, dtype=torch.float16) for _ in range(count)]
    native = layer.forward_native(*(t.clone() for t in inputs))
    with launching():
        assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), native)
