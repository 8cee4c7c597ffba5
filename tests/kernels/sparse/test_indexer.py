"""`index_tokens` and its caches. tests/decode/test_indexed_attention.py checks them against transformers."""

import itertools

import pytest
import torch

from tests.support import PRIVATE, assert_exact, each_half, launching, refused
from vllm_rocm._ops.attention.rope import random_angles, rotated
from vllm_rocm._ops.sparse.indexer import INDEX_TOKENS

pytestmark = pytest.mark.differs_by_wave
TOKENS = 23


class Sequences:
    """Two sequences' projections and angles, and caches that hold NaN."""

    def __init__(self, backend, guard, dtype=torch.bfloat16, head=128, turning=64, block_size=4):
        self.block_size = block_size
        self.heads = backend.randn(2, TOKENS, 3, head, dtype=dtype)
        self.angles = random_angles(2 * TOKENS, turning).view(2, TOKENS, -1).to(backend.device)
        self.weights = backend.randn(2, head, dtype=dtype)
        self.table = guard(torch.randperm(2 * TOKENS, device=backend.device).int().view(2, -1), pad=1)
        self.rows = guard(backend.full((2 * TOKENS, 1, 1, head + turning), torch.nan, dtype), pad=1)
        self.block_keys = guard(backend.full((TOKENS // block_size, 2, head), torch.nan, dtype)).transpose(0, 1)

    def arguments(self, spans, spare=0):
        """`spans` has each sequence's first and end."""
        heads, angles, slots = (
            torch.cat([*(own[first:end] for own, (first, end) in zip(each, spans, strict=True)), each[0, :spare]])
            for each in (self.heads, self.angles, self.table)
        )
        slots[len(slots) - spare :] = -1
        counts = [0, *itertools.accumulate(end - first for first, end in spans)], [end for _, end in spans]
        starts, lengths = (torch.tensor(each, dtype=torch.int32, device=heads.device) for each in counts)
        return {
            **{"q": heads[:, :2], "k": heads[:, 2], "angles": angles, "q_weight": self.weights[0]},
            **{"k_weight": self.weights[1], "eps": 0.25, "offset": 1.0, "index_rows": self.rows},
            **{"block_keys": self.block_keys, "block_table": self.table, "slots": slots, "cu_seqlens_q": starts},
            **{"seq_lens": lengths, "block_size": self.block_size},
        }

    def run(self, *spans, spare=0):
        with launching("index_tokens"):
            return INDEX_TOKENS(*self.arguments(spans, spare).values())

    def prepared(self, x, weight, angles):
        x = x.double()
        return rotated(x * (x.square().mean(-1, keepdim=True) + 0.25).rsqrt() * (1 + weight.double()), angles, False)


def assert_rounded_once(got, exact):
    assert ((got.double() - exact).abs() <= exact.abs() * torch.finfo(got.dtype).eps / 2 + 2**-18).all()


@each_half
@pytest.mark.parametrize(("head", "turning", "block_size"), [(128, 64, 4), (8, 8, 1), (136, 2, 3), (256, 256, 9)])
def test_a_prompt_against_the_formula(backend, guard, guarded_results, dtype, head, turning, block_size):
    each = Sequences(backend, guard, dtype, head, turning, block_size)
    q, sequences, positions = each.run((0, TOKENS), (0, TOKENS), spare=2)
    assert sequences.tolist() == [0] * TOKENS + [1] * TOKENS + [-1, -1]
    assert positions.tolist() == [*range(TOKENS), *range(TOKENS), -1, -1]
    exact_q = each.prepared(each.heads[:, :, :2].flatten(0, 1), each.weights[0], each.angles.flatten(0, 1))
    assert_rounded_once(q[:-2], exact_q)
    assert_exact(each.rows[each.table.long(), 0, 0], torch.cat([each.heads[:, :, 2], each.angles], 2))
    whole = TOKENS // block_size * block_size
    # In the order of the tokens, as the kernel adds them.
    sums = sum(each.heads[:, member:whole:block_size, 2:].float() for member in range(block_size))
    means = (sums.double() / block_size).float().to(dtype)
    first_angles = each.angles[:, :whole:block_size].to(dtype).double()
    exact_keys = each.prepared(means.flatten(0, 1), each.weights[1], first_angles.flatten(0, 1))
    assert_rounded_once(each.block_keys.flatten(0, 1), exact_keys[:, 0])


@pytest.mark.parametrize("block_size", [4, 9])
def test_no_bit_depends_on_the_passes_or_on_rejected_drafts(backend, guard, block_size):
    each = Sequences(backend, guard, block_size=block_size)
    each.run((0, TOKENS), (0, TOKENS))
    expected = each.block_keys.clone()
    each.rows.fill_(torch.nan)
    each.block_keys.fill_(torch.nan)
    edges = [(0, 0), (1, 6), (2, 6), (3, 7), (4, 8), (10, 11), (10, 17), (11, 18), (TOKENS, TOKENS)]
    for firsts, ends in itertools.pairwise(edges):
        heads, angles = each.heads, each.angles
        each.heads, each.angles = -heads, -angles
        each.run(*((first, first + 5) for first in firsts))
        each.heads, each.angles = heads, angles
        each.run(*zip(firsts, ends, strict=True), spare=1)
    assert_exact(each.block_keys, expected)


def test_counts_on_the_device_are_clamped(backend, guard):
    each = Sequences(backend, guard)
    each.rows.normal_()
    each.block_keys.zero_()
    arguments = each.arguments([(6, 13), (0, 9)])
    arguments["block_keys"] = each.block_keys[:, :4]
    arguments["block_table"][0, 12:16] = torch.tensor([-1, 2 * TOKENS, -5, 2**30])
    arguments["slots"][:2] = torch.tensor([2 * TOKENS, -2])
    for starts, lengths in (([0, 7, 99], [20, 5]), ([-3, 2, 16], [16, 2**30]), ([2, 7, 7], [-1, 9])):
        arguments["cu_seqlens_q"].copy_(torch.tensor(starts))
        arguments["seq_lens"].copy_(torch.tensor(lengths))
        arguments["slots"].fill_(-1 if starts[0] else 2 * TOKENS)
        copies = {name: arguments[name].clone() for name in ("index_rows", "block_keys")}
        expected = INDEX_TOKENS.reference(*(arguments | copies).values())
        torch.testing.assert_close(INDEX_TOKENS(*arguments.values()), expected)
        torch.testing.assert_close({name: arguments[name] for name in copies}, copies)
        assert not each.block_keys[:, 4:].any()


def test_no_tokens(one_backend, guard):
    arguments = Sequences(one_backend, guard).arguments([(3, 3), (0, 0)])
    assert [len(result) for result in PRIVATE.index_tokens(*arguments.values())] == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q[..., :60], "q has 2 heads of 60"),
        ("q", lambda q: q.float(), "q has dtype"),
        ("k", lambda k: k[1:], "k has shape"),
        ("k", lambda k: k.half(), "k has dtype"),
        ("angles", lambda angles: angles.repeat(1, 3), "angles has shape"),
        ("k_weight", lambda weight: weight[:8], "k_weight has shape"),
        ("eps", lambda _: -1.0, "epsilon is -1"),
        ("index_rows", lambda rows: rows[..., :128], "index_rows has shape"),
        ("block_keys", lambda keys: keys[:1], "block_keys has shape"),
        ("block_keys", lambda keys: keys[:1].expand(2, -1, -1), "overlap"),
        ("block_table", lambda table: table.long(), "block_table has dtype"),
        ("slots", lambda slots: slots[1:], "slots has shape"),
        ("cu_seqlens_q", lambda starts: starts[1:], "cu_seqlens_q has shape"),
        ("seq_lens", lambda lengths: lengths[1:], "seq_lens has shape"),
        ("block_size", lambda _: 0, "block_size is 0"),
    ],
)
def test_bad_arguments_are_refused(one_backend, guard, name, spoil, message):
    arguments = Sequences(one_backend, guard).arguments([(0, 5), (0, 4)])
    with refused(message):
        PRIVATE.index_tokens(*(arguments | {name: spoil(arguments[name])}).values())
