"""The radix select, on scores that reach each of its digits and its rule for ties."""

import pytest
import torch

import vllm_rocm
from tests.kernels.sparse.choices import assert_lists, expected_lists, new_lists
from tests.support import PRIVATE, launching, refused, rows_far_apart
from vllm_rocm._ops.sparse.selection import TOP_TOKENS


def check(scores, visible, budget, block_size, place=lambda tensor: tensor):
    lists = place(new_lists(len(scores), budget, block_size, scores.device))
    with launching("top_tokens"):
        counts = TOP_TOKENS(lists, place(scores), torch.tensor(visible, device=scores.device), block_size)
    expected = expected_lists(scores, visible, budget, block_size)
    assert_lists(lists, counts, expected)
    return expected


def hard_scores(blocks):
    def near_one(bits):
        return (torch.randint(1 << bits, (blocks,), dtype=torch.int32) + 0x3F800000).view(torch.float32)

    specials = torch.tensor([0.0, -0.0, 1e-45, -1e-45, torch.inf, -torch.inf, 3e38, -3e38, torch.nan, -torch.nan])
    rare = torch.rand(blocks) < 0.02
    rows = [
        torch.randn(blocks),
        -torch.rand(blocks),
        *(sign * near_one(bits) for bits in (1, 10, 11, 21, 22) for sign in (1, -1)),
        torch.zeros(blocks),
        torch.rand(blocks).where(rare, specials[torch.randint(2, (blocks,))]),
        specials[torch.randint(10, (blocks,))].where(rare, -torch.inf),
        torch.full((blocks,), torch.nan),
        torch.arange(blocks).float(),
    ]
    return torch.stack(rows)


@pytest.mark.differs_by_wave
@pytest.mark.parametrize(("blocks", "budget", "block_size"), [(700, 200, 4), (2500, 300, 1), (90, 3, 3)])
def test_ties_go_to_the_lower_block_at_every_digit(backend, guard, guarded_results, blocks, budget, block_size):
    scores = hard_scores(blocks).to(backend.device)
    visible = [blocks * block_size - row for row in range(len(scores))]
    expected = check(scores, visible, budget, block_size, lambda tensor: guard(tensor, pad=3))
    lists = torch.empty_like(expected)
    assert_lists(lists, TOP_TOKENS.reference(lists, scores.cpu(), torch.tensor(visible), block_size), expected)


@pytest.mark.differs_by_wave
def test_below_its_budget_the_list_is_every_token(backend):
    """Scores that a query does not see are the highest, and must not be read."""
    visible = list(range(30))
    scores = torch.rand(30, 8).where(torch.arange(8) < torch.arange(30)[:, None] // 4, torch.nan)
    lists = check(scores.to(backend.device), visible, 16, 4)
    for seen in range(20):
        assert lists[seen].tolist() == [*range(seen), *[-1] * (19 - seen)]


@pytest.mark.differs_by_wave
@pytest.mark.parametrize(
    ("blocks", "budget", "block_size"),
    [(65536, 2048, 4), pytest.param(202752, 2048, 1, marks=pytest.mark.slow), (9000, 8192, 1)],
)
def test_the_published_sizes_and_the_largest_budget(backend, blocks, budget, block_size):
    scores = torch.randn(2, 4, blocks).relu().sum(1)
    scores[1] *= torch.rand(blocks) < 0.004
    check(scores.to(backend.device), [blocks * block_size + block_size - 1] * 2, budget, block_size)


def test_counts_are_clamped_to_the_scores(one_backend):
    scores = torch.randn(4, 20, device=one_backend.device)
    lists = new_lists(4, 8, 2, scores.device)
    counts = TOP_TOKENS(lists, scores, torch.tensor([-1, 42, 2**40, -(2**40)], device=scores.device), 2)
    assert_lists(lists, counts, expected_lists(scores, [0, 41, 41, 0], 8, 2))


def test_offsets_are_64_bit(one_backend):
    check(rows_far_apart(torch.randn(2, 50, device=one_backend.device)), [50, 49], 8, 1)


def test_no_queries_and_no_blocks(one_backend):
    device = one_backend.device
    none = torch.zeros(0, dtype=torch.int32, device=device)
    assert TOP_TOKENS(new_lists(0, 8, 4, device), torch.zeros(0, 9, device=device), none, 4).shape == (0,)
    check(torch.zeros(2, 0, device=device), [3, 0], 8, 4)


def test_a_budget_beyond_the_kernel_goes_to_torch_and_says_so(one_backend):
    scores = torch.randn(1, 8300, device=one_backend.device)
    lists = new_lists(1, 8193, 1, scores.device)
    with vllm_rocm.trace() as calls:
        counts = TOP_TOKENS(lists, scores, torch.tensor([8300], device=scores.device), 1)
    assert [(call.op, "8192" in call.reason) for call in calls] == [("torch", True)]
    assert_lists(lists, counts, expected_lists(scores, [8300], 8193, 1))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("lists", lambda lists: lists[:, :-1], "lists has rows of 10"),
        ("lists", lambda lists: lists[:, :3], "lists has rows of 3"),
        ("lists", lambda lists: lists[:1], "lists has shape"),
        ("lists", lambda lists: lists.float(), "lists has dtype"),
        ("lists", lambda lists: lists[:1].expand(2, -1), "overlap"),
        ("scores", lambda scores: scores[0], "scores has shape"),
        ("scores", lambda scores: scores.int(), "scores has dtype"),
        ("visible", lambda visible: visible[:1], "visible has shape"),
        ("visible", lambda visible: visible.float(), "visible has dtype"),
        ("block_size", lambda _: 0, "block_size is 0"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    device = one_backend.device
    arguments = {
        "lists": new_lists(2, 8, 4, device),
        "scores": torch.randn(2, 9, device=device),
        "visible": torch.tensor([30, 36], device=device),
        "block_size": 4,
    }
    for op in (PRIVATE.top_tokens, TOP_TOKENS):
        with refused(message):
            op(*(arguments | {name: spoil(arguments[name])}).values())
