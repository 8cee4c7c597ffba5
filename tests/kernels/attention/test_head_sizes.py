"""Heads that are narrower than their kernel, values that are narrower than keys, and latent attention."""

import pytest
import torch

import vllm_rocm
from tests.paged import Batch, assert_attends
from tests.support import HALVES, assert_exact, before_unmapped_page, each_half, launching

F16, BF16 = HALVES
MIXED = [(19, 45), (1, 100)]


@pytest.mark.parametrize(("head", "values"), [(8, 8), (96, 96), (192, 128), (256, 24), (512, 512), (320, 272)])
def test_a_head_reads_and_writes_only_its_own_elements(backend, guard, head, values):
    batch = Batch(backend, MIXED, (2, 1), head, value_head=values)
    q, k, v, *rest = batch.tensors()
    out = guard(backend.full((20, 2, values), 0, BF16), pad=8)
    assert_attends(batch.run([*(guard(tensor, pad=8) for tensor in (q, k, v)), *rest], out=out), batch.exact())


@pytest.mark.parametrize("head", [*range(16, 257, 16), 72, 512])
def test_every_multiple_of_16(one_backend, head):
    batch = Batch(
        one_backend, [(9, 20), (1, 3)], (2, 1), head, F16, kv_dtype=torch.float8_e4m3fn if head % 32 else None
    )
    tensors = batch.tensors()
    tensors[:3] = map(before_unmapped_page, tensors[:3])
    assert_attends(batch.run(tensors), batch.exact())


@each_half
@pytest.mark.parametrize("is_fp8", [False, True], ids=["16 bits", "fp8"])
def test_latent_attention_reads_its_values_from_its_keys(backend, dtype, is_fp8):
    kv_dtype = torch.float8_e4m3fnuz if is_fp8 else None
    batch = Batch(backend, [(14, 37), (1, 170)], (5, 1), 576, dtype, block=7, kv_dtype=kv_dtype, value_head=512)
    batch.v = [k[..., :512] for k in batch.k]
    q, k, _, *rest = batch.tensors()
    k = before_unmapped_page(k)
    rest[-1] = 96  # Its splits must then loop.
    scales = {"k_scale": 0.5, "v_scale": 2.0} if is_fp8 else {}
    out = batch.run([q, k, k[..., :512], *rest], **scales)
    assert all(", 576, " in launch.kernel for launch in batch.launches[:2])
    assert_attends(out, batch.exact(**scales))


def test_a_view_that_starts_later_in_the_keys_is_not_taken_for_their_start(one_backend):
    batch = Batch(one_backend, MIXED, (2, 1), 576, value_head=512)
    batch.v = [k[..., 64:] for k in batch.k]
    q, k, _, *rest = batch.tensors()
    assert_attends(batch.run([q, k, k[..., 64:], *rest]), batch.exact())


@pytest.mark.parametrize(("head", "values"), [(192, 128), (576, 0), (24, 10)])
@pytest.mark.differs_by_wave
def test_write_kv_cache_takes_narrower_values(backend, guard, head, values):
    k, v = (backend.ints(3, 2, size, dtype=F16) for size in (head, values))
    k_cache = guard(backend.full((2, 4, 2, head), 9, F16))
    v_cache = guard(backend.full((2, 4, 2, values), 9, F16), pad=8) if values else k_cache[..., :0]
    with launching("write_cache"):
        vllm_rocm.write_kv_cache(k, v, k_cache, v_cache, torch.tensor([5, 0, 7], device=backend.device))
    for tokens, cache in ((k, k_cache), (v, v_cache)):
        assert_exact(cache.flatten(0, 1)[[5, 0, 7]], tokens)
        assert (cache.flatten(0, 1)[[1, 2, 3, 4, 6]] == 9).all()
