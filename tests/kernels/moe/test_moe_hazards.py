"""The faults that other libraries' expert kernels have had."""

import math

import pytest
import torch

import vllm_rocm
from tests.kernels.moe.layers import PRODUCTS, Layer, assert_close
from tests.support import assert_exact, each_half, launching, needs_simulator

F16 = torch.float16


@pytest.mark.parametrize("n", [1, 33, 300])
def test_every_token_picks_one_expert_and_most_experts_get_none(backend, guarded_results, n):
    layer = Layer.random("int4 32", 512, 32, 96, F16, backend.device)
    x, weights, ids = layer.tokens(n, 1)
    ids.fill_(317)
    with launching(*PRODUCTS):
        assert_close(layer(x, weights, ids), layer.exact(x, weights, ids))


@pytest.mark.parametrize("n", [20, 700])
def test_an_expert_with_several_tiles_beside_one_with_a_single_pair(backend, guarded_results, n):
    layer = Layer.random("dense", 5, 16, 8, F16, backend.device)
    x, weights, ids = layer.tokens(n, 3)
    ids = torch.tensor([0, 0, 0, 2, 2], device=x.device)[ids]
    ids[n // 2, 1] = 4
    with launching(*PRODUCTS):
        assert_close(layer(x, weights, ids), layer.exact(x, weights, ids))


@pytest.mark.parametrize("n", [1, 7, 80])
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_bad_ids_add_nothing_whatever_their_weights(backend, guarded_results, id_dtype, n):
    layer = Layer.random("dense", 2, 32, 16, F16, backend.device, biased=True)
    x, weights, ids = layer.tokens(n, 6)
    limits = torch.iinfo(id_dtype)
    ids = ids.to(id_dtype)
    # The last is a good id in its low word.
    ids[:, 1:5] = torch.tensor([-1, 2, limits.min, limits.max // 2 + 2 if id_dtype == torch.int64 else limits.max])
    weights[:, 1:5] = math.nan
    with launching(*PRODUCTS):
        assert_close(layer(x, weights, ids), layer.exact(x, weights, ids))
        assert not layer(x, weights, torch.full_like(ids, -1)).any()


@pytest.mark.parametrize("n", [1, 7, 80])
def test_nan_in_one_token_or_an_unchosen_expert_reaches_no_other(one_backend, n):
    layer = Layer.random("dense", 3, 40, 24, F16, one_backend.device, activation="gpt_oss")
    x, weights, ids = layer.tokens(n + 1, 2)
    ids += ids == 1
    exact = layer.exact(x, weights, ids)
    layer.gate_up.module[1] = layer.down.module[1] = x[n, 3] = math.nan
    assert_close(layer(x[:n], weights[:n], ids[:n]), exact[:n])
    y = layer(x, weights, ids)
    assert_close(y[:n], exact[:n])
    assert y[n].isnan().all()


@pytest.mark.parametrize(("n", "top_k"), [(1, 40), (30, 40)], ids=["more than a workgroup's teams", "too many to scan"])
def test_a_large_top_k(one_backend, n, top_k):
    layer = Layer.random("dense", 50, 16, 8, F16, one_backend.device)
    tokens = layer.tokens(n, top_k)
    with launching("sum_pairs"):
        assert_close(layer(*tokens), layer.exact(*tokens))


@pytest.mark.parametrize("n", [1, 9, 70])
def test_the_order_of_sums_does_not_follow_the_schedule(one_backend, n):
    layer = Layer.random("int4 32", 4, 64, 32, torch.bfloat16, one_backend.device)
    tokens = layer.tokens(n, 4)
    with launching(*PRODUCTS):
        first = layer(*tokens)
    for _ in range(100 if first.is_cuda else 3):
        assert_exact(layer(*tokens), first)


@needs_simulator
@pytest.mark.parametrize("n", [1, 9, 70])
def test_nor_the_order_of_waves(backend, n):
    layer = Layer.random("dense", 4, 520, 32, torch.bfloat16, backend.device)
    tokens = layer.tokens(n, 4)
    with vllm_rocm.simulate(backend.arch.id, reverse_waves=True), launching(*PRODUCTS):
        reversed_waves = layer(*tokens)
    assert_exact(layer(*tokens), reversed_waves)


@pytest.mark.parametrize("n", [1, 3, 2100])
def test_expert_offsets_past_4_gib(one_backend, n):
    """Only the last expert's memory is ever touched."""
    experts = 512 if n < 2100 else 128
    one = Layer.random("dense", 1, 16, 8, F16, one_backend.device)
    x, weights, ids = one.tokens(n, 1)
    stride = 2**31 // (experts - 1) // 128 * 128 + 128
    gate_up = x.new_empty(experts * stride).as_strided((experts, 16, 16), (stride, stride // 16, 1))
    gate_up[-1] = one.gate_up.module[0]
    assert gate_up[-1].data_ptr() - gate_up.data_ptr() > 2**32
    with launching("expert_"):
        y = vllm_rocm.moe(x, gate_up, one.down.module.expand(experts, -1, -1), weights, ids + experts - 1)
    assert_close(y, one.exact(x, weights, ids))


@each_half
@pytest.mark.parametrize("n", [1, 5, 40])
def test_gate_and_up_in_gpt_osss_layout(backend, dtype, n):
    gate_up = backend.full((1, 16, 8), 0, dtype)
    gate_up[0, 0::2, 0] = 10
    gate_up[0, 1::2, 0] = -10
    down = torch.eye(8, dtype=dtype, device=backend.device)[None]
    tokens = backend.full((n, 1), 1, torch.float32), backend.full((n, 1), 0, torch.int32)
    with launching(*PRODUCTS):
        y = vllm_rocm.moe(
            backend.full((n, 8), 1, dtype), gate_up, down, *tokens, activation="gpt_oss", interleaved=True
        )
    assert_exact(y, backend.full((n, 8), -6 * 7 / (1 + math.exp(-11.914)), torch.float64))


@pytest.mark.parametrize("n", [1, 5, 40])
def test_sums_of_down_stay_in_fp32_until_they_are_weighed(backend, n):
    """Each expert's result is far beyond fp16, and the two cancel but for 64."""
    gate_up = backend.full((2, 16, 8), 4, F16)
    down = backend.full((2, 8, 8), 256, F16)
    down[1, :, 0] = 255.875
    weights = torch.tensor([[0.5, -0.5]] * n, device=backend.device)
    ids = torch.tensor([[0, 1]] * n, device=backend.device)
    with launching(*PRODUCTS):
        y = vllm_rocm.moe(backend.full((n, 8), 1, F16), gate_up, down, weights, ids)
    assert_exact(y, backend.full((n, 8), 64, F16))
