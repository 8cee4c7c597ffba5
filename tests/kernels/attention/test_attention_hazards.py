"""Faults that users have met in other libraries' attention. With Q = 0, a row is the mean of the V rows it sees."""

import itertools

import pytest
import torch

from tests.paged import Batch
from tests.support import assert_exact, each_half
from vllm_rocm import _plan
from vllm_rocm._runtime import cards

F16 = torch.float16

# With one head the few queries below are decode's, and with 40 they are prefill's.
each_path = pytest.mark.parametrize("heads", [(1, 1), (40, 1)], ids=["decode", "prefill"])


def counting(backend, lengths, heads, dtype=F16):
    """Q = 0 and V[j] = j."""
    batch = Batch(backend, lengths, heads, 256, dtype)
    batch.q.zero_()
    for v in batch.v:
        v.copy_(torch.arange(len(v), device=backend.device)[:, None, None])
    return batch


def assert_rows(out, values):
    assert_exact(out, torch.as_tensor(values, device=out.device)[:, None, None].expand(out.shape))


@each_path
@each_half
@pytest.mark.parametrize(("filler", "spare"), [(torch.nan, -1), (torch.inf, 2**31 - 1)])
def test_nan_in_the_last_blocks_tail(backend, heads, dtype, filler, spare):
    batch = counting(backend, [(2, 17)], heads, dtype)
    assert_rows(batch.run(batch.tensors(filler, spare)), [7.5, 8])


@each_path
def test_nan_and_dead_blocks_before_the_window(backend, heads):
    batch = counting(backend, [(2, 42)], heads)
    tensors = batch.tensors(hidden=37)
    tensors[3][:, :2] = -1
    assert_rows(batch.run(tensors, window=4), [38.5, 39.5])


@each_path
def test_causal_mask_from_the_wrong_corner(backend, heads):
    assert_rows(counting(backend, [(2, 5), (0, 9), (2, 5)], heads).run(), [1.5, 2, 1.5, 2])


@each_path
def test_rows_that_see_nothing(backend, heads):
    batch = counting(backend, [(3, 1), (2, 0)], heads)
    batch.v[0].fill_(7)
    assert_rows(batch.run(), [0, 0, 7, 0, 0])
    assert_rows(batch.run(sinks=backend.full((heads[0],), 0, F16)), [0, 0, 3.5, 0, 0])


def test_window_off_by_one(backend):
    assert_rows(counting(backend, [(70, 70)], (2, 1)).run(window=4), [0, 0.5, 1, *(i - 1.5 for i in range(3, 70))])


@pytest.mark.parametrize("heads", [(16, 2), (24, 4)], ids=str)
@pytest.mark.parametrize("queries", [15, 16, 257])
def test_lds_over_the_cap(backend, heads, queries):
    # A window keeps the simulator's work linear in the queries, and changes neither the plan nor the values.
    batch = Batch(backend, [(queries, queries)], heads)
    values = torch.arange(1, heads[1] + 1, device=backend.device)
    batch.q.zero_()
    batch.v[0].copy_(values[:, None])
    out = batch.run(window=None if backend.device == "cuda" or queries < 257 else 8)
    assert_exact(out, values.repeat_interleave(heads[0] // heads[1])[:, None].expand(out.shape))
    assert all(launch.lds_bytes <= backend.arch.lds_bytes for launch in batch.launches)


@each_path
def test_fp16_accumulators(backend, heads):
    batch = counting(backend, [(2, 128)], heads)
    batch.v[0].fill_(1000)
    assert (batch.run()[-1] == 1000).all()
    batch.q.fill_(300)
    batch.v[0][::2] = 1
    batch.v[0][1::2] = 3
    for key in (300, -300):
        batch.k[0].fill_(key)
        assert (batch.run()[-1] == 2).all()


@each_path
def test_huge_bf16_scores(backend, heads):
    batch = counting(backend, [(2, 6)], heads, torch.bfloat16)
    batch.q.fill_(3 * 2.0**30)
    batch.k[0].fill_(7 * 2.0**20)
    assert_rows(batch.run(scale=0.3), [2, 2.5])


@each_path
def test_counts_beyond_the_tensors_are_never_followed(backend, guard, heads):
    batch = counting(backend, [(2, 16)], heads)
    q, k, v, table, starts, lengths, *_ = batch.tensors()
    starts[1] = 2
    lengths[0] = 10**6
    out = batch.run([guard(q), guard(k), guard(v), guard(table[:, :1]), starts, lengths, 2, 16], out=guard(q.clone()))
    assert_rows(out, [7, 7.5])


@each_path
def test_range_is_kept_up_to_the_documented_limit(backend, heads):
    """docs/attention.md promises values up to 2^127 divided by the number of keys."""
    batch = counting(backend, [(2, 512)], heads, torch.bfloat16)
    batch.v[0].fill_(2.0**118)
    assert (batch.run() == 2.0**118).all()


def test_no_grid_is_too_tall():
    for arch, head in itertools.product(cards.ARCHS.values(), (64, 256)):
        for sequences, queries in ((64, 8192), (10**5, 1)):
            cache = _plan.CacheLayout("bfloat16", 2**16, 16, 8, head, head)
            problem = _plan.AttentionProblem(
                "bfloat16", cache, 64, sequences, sequences * queries, queries, 2**20, 2**16
            )
            for plan in _plan.attention_launches(arch, problem):
                x, y, z = plan.grid
                assert x * plan.threads < 2**32 and max(y, z) <= 65535 and x * z >= plan.blocks


def test_an_understated_max_seqlen_q_that_the_token_count_gives_away(backend):
    batch = counting(backend, [(18, 18), (1, 3)], (2, 1))
    assert_rows(batch.run([*batch.tensors()[:6], 1, 1]), [*(i / 2 for i in range(18)), 1])
