"""vLLM's dense layers. They reach its op only with GPU tensors, so the op's CUDA kernel is called by its key."""

import sys
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

from vllm.model_executor.layers import utils as layers
from vllm.model_executor.layers.linear import QKVParallelLinear, ReplicatedLinear

import vllm_rocm
from tests.cli.test_commands import run
from tests.support import assert_exact, assert_sums, each_half, launching, product
from tools import fake_rocm
from tools.fake_rocm.site import amdsmi
from vllm_rocm._cli.commands import tune
from vllm_rocm._ops.core import raw
from vllm_rocm._runtime import cards, library, timing

pytestmark = pytest.mark.usefixtures("config")


@pytest.fixture(autouse=True)
def _as_if_on_the_gpu(card, monkeypatch):
    monkeypatch.setattr(layers, "num_compute_units", lambda: card.arch.compute_units)


def loaded(card, m, k, dtype=torch.float16):
    layer = ReplicatedLinear(k, m, bias=False, params_dtype=dtype, return_bias=False)
    layer.weight.weight_loader(layer.weight, card.ints(m, k, dtype=dtype))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def routes(layer, x):
    with vllm_rocm.trace() as calls:
        assert_sums(layer(x), product(x, layer.weight))
    return [call.op for call in calls]


@each_half
@pytest.mark.parametrize("n", [1, 5, 12])
def test_a_fused_layer_gives_vllms_own_result(card, start, dtype, n):
    start("linear")
    layer = QKVParallelLinear(1024, 8, 2, 1, bias=True, params_dtype=dtype, return_bias=False)
    for shard, rows in zip("qkv", (16, 8, 8), strict=True):
        layer.weight.weight_loader(layer.weight, card.ints(rows, 1024, dtype=dtype), shard)
        layer.bias.weight_loader(layer.bias, card.ints(rows, dtype=dtype), shard)
    layer.quant_method.process_weights_after_loading(layer)
    if card.arch.id == "gfx1151":
        layer.weight.data = layers.maybe_pad_weight_avoid_cache_aliasing(layer.weight.data)
        assert layer.weight.stride(0) > 1024
    x = card.ints(n, 1024, dtype=dtype)
    with launching(), vllm_rocm.trace() as calls:
        got = layer(x)
    assert calls == [vllm_rocm.select_kernel(card.arch.id, n, 32, 1024, dtype, bias=True)]
    assert_exact(got, layers.default_unquantized_gemm(layer, x, layer.weight, layer.bias))
    assert_sums(got, product(x, layer.weight, layer.bias))


def test_by_default_vllm_keeps_the_shapes_that_it_has_a_right_kernel_for(card, start):
    start()
    shapes = (2, 16), (1, 4), (7, 16), (40, 16)
    got = [routes(loaded(card, m, 64), card.ints(n, 64, dtype=torch.float16)) for n, m in shapes]
    expected = {
        "gfx1030": [["gemv_f16_rdna2"]] * 3,
        "gfx1151": [[], ["LLMM1"], ["wvSplitKrc"]],
        "gfx942": [[], [], ["wvSplitKrc"]],
    }
    assert got == [*expected[card.arch.id], ["torch"]]


@pytest.mark.parametrize("card", ["gfx1151", "gfx942"], indirect=True)
def test_we_take_the_few_tokens_that_vllm_sends_to_the_blas_for_a_weight_beyond_its_cache(card, start, monkeypatch):
    monkeypatch.setattr(layers, "_skinny_gemm_max_weight_bytes", lambda: 16 * 64 * 2)
    start()
    got = [routes(loaded(card, m, 64), card.ints(n, 64, dtype=torch.float16)) for n, m in ((2, 16), (2, 24), (1, 24))]
    assert got == [[], ["wvSplitK"], []]


@pytest.mark.parametrize("card", ["gfx1151"], indirect=True)
def test_amdsmi_lists_no_l3_cache(card, start, monkeypatch, request):
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.setenv(fake_rocm.ARCH, card.arch.id)
    layers._skinny_gemm_max_weight_bytes.cache_clear()
    request.addfinalizer(layers._skinny_gemm_max_weight_bytes.cache_clear)
    start()
    layer = loaded(card, 16, 64)
    assert [routes(layer, card.ints(n, 64, dtype=torch.float16)) for n in range(2, 7)] == [[]] * 4 + [["wvSplitKrc"]]


@pytest.mark.parametrize("card", ["gfx942"], indirect=True)
def test_tune_times_vllms_kernel_and_we_take_only_the_calls_that_we_won(card, start, monkeypatch):
    def microseconds(call, copies, replays=15):
        with mock.patch.object(layers.ops, "wvSplitK", wraps=layers.ops.wvSplitK) as theirs:
            call(copies[0])
        return {1: 20.0, 2: 5.0}[len(copies[0][0])] if theirs.called else 10.0

    monkeypatch.setattr(raw, "DEFINED_ELSEWHERE", ["wvSplitK"])
    monkeypatch.setattr(tune, "real_card", lambda _: cards.simulation.card)
    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setattr(timing, "copies_for", lambda *_: 1)
    rows = run("tune", "--shape", "16x64", "--dtype", "float16", "-n", 1, "-n", 2, "-n", 8, "--json")["rows"]
    assert [row["vllm_us"] for row in rows] == [20.0, 5.0, None]
    monkeypatch.setattr(raw, "DEFINED_ELSEWHERE", [])
    start()
    got = [routes(loaded(card, m, 64), card.ints(n, 64, dtype=torch.float16)) for n, m in ((1, 16), (2, 16), (1, 24))]
    assert got == [["wvSplitK"], [], []]


@pytest.mark.parametrize("card", ["gfx1201"], indirect=True)
def test_by_default_vllm_keeps_its_rdna4_kernel(card, start, monkeypatch):
    theirs = mock.Mock(side_effect=lambda x, weight, m, units, bias: torch.ops._rocm_C.skinny_gemm(x, weight, bias))
    monkeypatch.setattr(layers.ops, "swmmac_gemm", theirs)
    start()
    layer = loaded(card, 16, 64)
    assert [routes(layer, card.ints(n, 64, dtype=torch.float16)) for n in (9, 8)] == [["wvSplitKrc"], []]
    assert theirs.call_args.args[0].shape == (8, 64)


@pytest.mark.parametrize("card", ["gfx942"], indirect=True)
def test_vllm_is_asked_once_for_each_shape_which_kernel_it_would_use(card, start, load, monkeypatch):
    def with_other_thresholds(x, weight, bias=None):
        asked.append(len(x))
        if len(x) == 2:
            return torch.nn.functional.linear(x, weight, bias)
        if len(x) == 7:
            return torch.ops._rocm_C.skinny_gemm(x, weight, bias)
        return (x.double()[:, None] * weight).sum(2).to(x.dtype)  # As AITER does, this runs neither.

    asked = []
    layer = loaded(card, 16, 64)
    start()
    load(layer)
    monkeypatch.setattr(layers, "rocm_unquantized_gemm_impl", with_other_thresholds)
    got = [routes(layer, card.ints(n, 64, dtype=torch.float16)) for n in (2, 2, 7, 12)]
    assert got == [["wvSplitK"], ["wvSplitK"], [], []]
    assert asked == [2, 7, 7, 12, 12]


@pytest.mark.parametrize(
    ("variable", "value"), [("VLLM_ROCM_USE_SKINNY_GEMM", "0"), ("VLLM_BATCH_INVARIANT", "1")], ids=["skinny", "batch"]
)
def test_vllms_switches_are_respected(card, start, load, monkeypatch, variable, value):
    layer = loaded(card, 16, 64)
    monkeypatch.setenv(variable, value)
    before = torch._C._dispatch_dump("vllm::rocm_unquantized_gemm")
    start("linear")
    assert "took over nothing" in load(layer)[-1]
    assert torch._C._dispatch_dump("vllm::rocm_unquantized_gemm") == before
    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)  # Its kernel needs a GPU.
    with library.launches() as launches:
        assert routes(layer, card.ints(7, 64, dtype=torch.float16)) == []
    assert not launches


def test_nothing_is_registered_for_cpu_tensors(start):
    start("linear")
    with library.launches() as launches:
        torch.ops.vllm.rocm_unquantized_gemm(*torch.ones(2, 7, 64, dtype=torch.float16))
    assert not launches
