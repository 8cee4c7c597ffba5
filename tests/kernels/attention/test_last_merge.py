"""Decode whose last workgroup merges the splits."""

import pytest
import torch

from tests.paged import Batch, assert_attends
from tests.support import HALVES, PRIVATE, assert_exact, demanded, each_half, launching, needs_simulator
from vllm_rocm._ops.core.counters import new_counters

F16, BF16 = HALVES


def attend(batch, counters, *, window=0, sinks=None, v_scale=None):
    out = torch.full((*batch.q.shape[:2], batch.v[0].shape[2]), torch.nan, dtype=batch.q.dtype, device=batch.device)
    options = batch.q.shape[2] ** -0.5, True, window, 0.0, sinks, None, v_scale
    with launching("decode_attention") as batch.launches:
        PRIVATE.merging_attention(out, *batch.tensors(), *options, counters)
    assert not counters.any()
    return out


def merged_itself(batch):
    return batch.launches[-1].kernel.startswith("decode_attention") and batch.launches[-1].splits > 1


@each_half
def test_every_decode_kernel_merges(backend, guard, guarded_results, dtype):
    ran = set()
    for head in (56, 128, 256, 576):
        for kv_dtype in (dtype, torch.float8_e4m3fn):
            keys = 70 if head == 576 else 130
            lengths = [(1, keys), (1, 0), (0, 5), (1, 33)]
            batch = Batch(backend, lengths, (3, 1), head, dtype, kv_dtype=kv_dtype, value_head=min(head, 512))
            sinks = backend.randn(3, dtype=dtype)
            counters = guard(new_counters(backend.device)[:4])
            out = attend(batch, counters, sinks=sinks, v_scale=backend.full((), 0.5, torch.float32))
            assert merged_itself(batch)
            assert_attends(out, batch.exact(sinks=sinks, v_scale=1 if kv_dtype == dtype else 0.5))
            ran.add(batch.launches[0].kernel)
    name = "bf16" if dtype == BF16 else "f16"
    assert ran == demanded(backend.arch, *(f"decode_attention<{name}, {stored}," for stored in (name, "fp8")))


@pytest.mark.parametrize("tiles", [3, 8, 9, 16, 17])
def test_no_split_is_lost_or_doubled(backend, tiles):
    """All scores are zero, and each tile's values fill a column of their own."""
    batch = Batch(backend, [(1, 32 * tiles)], (2, 1), 128, F16)
    batch.q.zero_()
    batch.v[0] = torch.eye(128, device=backend.device)[:tiles, None].repeat_interleave(32, 0).half() * tiles
    out = attend(batch, new_counters(backend.device))
    assert merged_itself(batch) == (tiles <= 16)
    assert_exact(out, (torch.arange(128, device=backend.device) < tiles).expand(1, 2, 128))


def test_splits_whose_scores_are_far_apart(backend):
    """The best key is in the first split for one head, and in the last for the other."""
    batch = Batch(backend, [(1, 32 * 12)], (2, 1), 64, F16)
    batch.q[0] = 64 * torch.eye(64, device=backend.device)[:2]
    batch.k[0][[3, -3], 0, [0, 1]] = 100
    out = attend(batch, new_counters(backend.device))
    assert merged_itself(batch)
    assert_exact(out[0], batch.v[0][[3, -3], 0])


@pytest.mark.parametrize("window", [0, 100])
def test_sequences_with_different_numbers_of_queries(backend, window):
    batch = Batch(backend, [(1, 200), (2, 33), (0, 9), (2, 130), (1, 1)], (4, 2), 64, BF16, block=7)
    out = attend(batch, new_counters(backend.device), window=window)
    assert merged_itself(batch)
    assert_attends(out, batch.exact(window=window or None))


@needs_simulator
@pytest.mark.parametrize(("lengths", "heads"), [([(1, 100), (20, 27)], (4, 1)), ([(1, 100)], (20, 1))], ids=str)
def test_whole_tiles_of_rows_beside_prefill_or_another_tile(one_backend, lengths, heads):
    batch = Batch(one_backend, lengths, heads, 256)
    out = attend(batch, new_counters(one_backend.device))
    assert merged_itself(batch)
    assert_attends(out, batch.exact())


@pytest.mark.parametrize(
    ("keys", "heads", "counters"), [(4000, 2, 2), (200, 64, 2), (200, 2, 1)], ids=["splits", "rows", "counters"]
)
def test_too_many_splits_or_rows_or_too_few_counters_keep_the_merge_kernel(backend, keys, heads, counters):
    batch = Batch(backend, [(1, keys)], (heads, 2), 128)
    assert_attends(attend(batch, new_counters(backend.device)[:counters]), batch.exact())
    assert batch.launches[-1].kernel == "merge_attention"
