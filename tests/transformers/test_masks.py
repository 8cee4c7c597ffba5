"""Any mask either becomes pages that give its result, or is refused."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.attention.masks import AttentionShape, plan_for_mask
from vllm_rocm._transformers.attention.pages import attend


@st.composite
def masks(draw):
    """Returns a mask, and whether it is of a kind that transformers builds."""
    queries = draw(st.integers(1, 45))
    past = draw(st.integers(0, 6))
    keys = past + queries + draw(st.integers(0, 3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    distance = torch.arange(past, past + queries)[:, None] - torch.arange(keys)
    kind = draw(st.sampled_from(["causal", "window", "chunks", "full", "random"]))
    mask = {
        "causal": distance >= 0,
        "window": (distance >= 0) & (distance < 5),
        "chunks": (distance >= 0) & (distance <= torch.arange(past, past + queries)[:, None] % 7),
        "full": torch.ones(queries, keys, dtype=torch.bool),
        "random": torch.rand(queries, keys, generator=generator) < 0.8,
    }[kind].repeat(3, 1, 1, 1)
    mask[0, ..., : draw(st.integers(0, keys))] = False
    mask[1, ..., draw(st.integers(0, keys)) :] = False
    mask[2] &= torch.rand(keys, generator=generator) < draw(st.sampled_from([0.6, 1.0]))
    return mask, kind != "random"


@settings(max_examples=150)
@given(masks())
def test_pages_give_the_masks_result(case):
    mask, is_usual = case
    batch, _, queries, keys = mask.shape
    q = torch.randn(batch, 2, queries, 8)
    k, v = torch.randn(2, batch, 2, keys, 8)
    try:
        plan = plan_for_mask(mask, AttentionShape(batch, queries, keys, 2, mask.device), known_binary=False)
    except UnsupportedError:
        assert not is_usual
        return
    ours = sum(attend(q, k, v, pages, 0.3, None, None) for pages in plan.pages)
    weights = (0.3 * q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num()
    torch.testing.assert_close(ours, (weights @ v).transpose(1, 2).flatten(0, 1))
