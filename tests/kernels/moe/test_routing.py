"""`select_experts`, against transformers' routers and on logits that have no order."""

import math

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import vllm_rocm
from tests.support import PRIVATE, launching, refused
from vllm_rocm import select_experts

GROUPED = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


def on_both_paths(logits, *arguments, **options):
    """The kernel's result, which the fallback's must equal."""
    with launching("select_experts") as launches:
        weights, ids = select_experts(logits, *arguments, **options)
    assert len(launches) == 1
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    torchs_weights, torchs_ids = select_experts(logits.clone().requires_grad_(), *arguments, **options)
    assert torch.equal(ids, torchs_ids)
    torch.testing.assert_close(weights, torchs_weights.detach(), equal_nan=True)
    return weights, ids


def assert_routes_as(router, logits, top_k, **options):
    router.to(logits.device).requires_grad_(False).weight.copy_(torch.eye(logits.shape[1]))
    outputs = router(logits)
    if isinstance(outputs, torch.Tensor):
        pytest.skip("this release of transformers chooses the experts outside the router")
    _, their_weights, their_ids = outputs
    weights, ids = on_both_paths(logits, top_k, **options)
    spread = torch.zeros_like(logits)
    torch.testing.assert_close(spread.scatter(1, ids.long(), weights), spread.scatter(1, their_ids, their_weights))


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 2), (60, 4), (128, 8), (200, 70), (512, 10), (1024, 8)])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.differs_by_wave
def test_qwens_softmax(backend, guarded_results, experts, top_k, renormalize):
    sizes = {"hidden_size": experts, "num_attention_heads": 1, "num_experts": experts, "num_experts_per_tok": top_k}
    router = Qwen3MoeTopKRouter(transformers.Qwen3MoeConfig(**sizes, norm_topk_prob=renormalize))
    assert_routes_as(router, 3 * backend.randn(2, experts, dtype=torch.float32), top_k, renormalize=renormalize)


def test_gpt_osss_softmax_over_the_chosen(one_backend):
    router = GptOssTopKRouter(transformers.GptOssConfig(hidden_size=32, num_local_experts=32))
    assert_routes_as(router, 20 * one_backend.randn(9, 32, dtype=torch.float32), 4)


@pytest.mark.parametrize(("experts", "renormalize"), [(256, True), (40, False)])
@pytest.mark.differs_by_wave
def test_deepseeks_groups_and_bias(backend, experts, renormalize):
    sizes = {"hidden_size": experts, "n_routed_experts": experts, "norm_topk_prob": renormalize}
    router = DeepseekV3TopkRouter(transformers.DeepseekV3Config(**sizes))
    bias = router.e_score_correction_bias.uniform_(0, 0.4).to(backend.device)
    logits = backend.randn(4, experts, dtype=torch.float32)
    assert_routes_as(router, logits, 8, bias=bias, renormalize=renormalize, **GROUPED)


@pytest.mark.parametrize("options", [{}, GROUPED], ids=["plain", "grouped"])
@pytest.mark.differs_by_wave
def test_ties_go_to_the_lower_id(backend, options):
    logits = backend.full((3, 256), 0, torch.bfloat16)
    logits[1, 0::2] = -0.0
    logits[2, [255, 130, 64]] = 1
    _, ids = on_both_paths(logits, 5, **options)
    assert ids.tolist() == [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [64, 130, 255, 0, 1]]


@pytest.mark.parametrize(("experts", "top_k"), [(130, 9), (512, 10), (200, 70)])
@pytest.mark.differs_by_wave
def test_the_best_may_tie_across_waves_or_crowd_into_one(backend, experts, top_k):
    scattered = backend.ints(6, experts, dtype=torch.float32, bound=experts // 8)
    rising = torch.arange(experts, device=backend.device) // 3
    logits = torch.cat([scattered, rising[None], -rising[None]])
    _, ids = on_both_paths(logits, top_k)
    assert torch.equal(ids.long(), logits.argsort(dim=1, descending=True, stable=True)[:, :top_k])


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid"}, GROUPED, GROUPED | {"scoring": "softmax"}])
@pytest.mark.differs_by_wave
def test_ids_are_distinct_and_in_range_whatever_the_logits_hold(backend, options):
    values = torch.tensor([math.nan, -math.inf, math.inf, 0, -3e38, 3e38], device=backend.device)
    logits = torch.cat([values[:, None].expand(-1, 72), values[torch.randint(6, (4, 72))]])
    with launching("select_experts"):
        _, ids = select_experts(logits, 36, **options)
    assert all(len(set(row)) == 36 and min(row) >= 0 and max(row) < 72 for row in ids.tolist())


@pytest.mark.differs_by_wave
def test_nan_comes_last_and_a_masked_wave_spoils_no_weight(backend):
    logits = backend.full((1, 130), -math.inf, torch.float32)
    logits[0, 129] = 5
    weights, _ = on_both_paths(logits, 2)
    assert weights.tolist() == [[1, 0]]
    logits[0, 0] = math.nan
    assert on_both_paths(logits, 3)[1].tolist() == [[129, 1, 2]]


def test_a_negative_merit_in_a_kept_group_beats_a_dropped_group(one_backend):
    bias = torch.tensor([-5, -5, -9, -4, -9, -9], device=one_backend.device, dtype=torch.float16)
    _, ids = on_both_paths(one_backend.full((1, 6), 0, torch.float16), 2, bias=bias, groups=3, top_groups=1)
    assert ids.tolist() == [[0, 1]]


def test_views_no_tokens_and_more_experts_than_the_kernel_takes(one_backend, guard):
    logits = one_backend.randn(3, 40, dtype=torch.float32)
    expected = logits.topk(4).indices.int()
    for view in (guard(logits, pad=3, offset=1), guard(logits, strides=(1, 3))):
        assert torch.equal(on_both_paths(view, 4)[1], expected)
    assert select_experts(logits[:0], 4)[0].shape == (0, 4)
    wide = one_backend.randn(2, 1025, dtype=torch.float32)
    with vllm_rocm.trace() as calls:
        assert torch.equal(select_experts(wide, 4)[1], wide.topk(4).indices.int())
    assert calls[0].op == "torch" and "1024 experts" in calls[0].reason


def test_bad_arguments_are_refused(one_backend):
    logits = one_backend.randn(3, 12, dtype=torch.float16)
    for options, message in (
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 13}, "top_k is 13"),
        ({"top_k": 5, "groups": 3}, "top_k is 5; expected 1 to the 4"),
        ({"groups": 5}, "groups is 5"),
        ({"groups": 3, "top_groups": 4}, "top_groups is 4"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"bias": logits}, r"bias is \[3, 12\]"),
        ({"logits": logits[0]}, r"logits is float16 \[12\]"),
        ({"logits": logits.int()}, "logits is int32"),
    ):
        with refused(f"select_experts: {message}", ValueError):
            select_experts(**{"logits": logits, "top_k": 2} | options)
    for bias, top_k, groups in ((None, 13, 1), (None, 2, 0), (None, 5, 3), (logits[0, 1:], 2, 1)):
        with refused("select_experts"):
            PRIVATE.select_experts(logits, bias, top_k, False, True, groups, 1, 1.0)
