import gc
import itertools

import pytest
import torch

import vllm_rocm
from tests.paged import Batch, assert_attends
from tests.support import (
    HALVES,
    OPS,
    assert_exact,
    before_unmapped_page,
    demanded,
    each_half,
    launching,
    needs_gpu,
    needs_simulator,
)
from vllm_rocm import _plan
from vllm_rocm._runtime import library

F16, BF16 = HALVES
FP8S = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
each_head = pytest.mark.parametrize("head", [64, 128, 256])


@each_half
@pytest.mark.parametrize("head", [64, 128, 256, 576])
def test_every_kernel_and_every_step_of_the_ladder(backend, dtype, head):
    ran = set()
    for kv_dtype in (dtype, FP8S[head == 128]):
        lengths = [(70, 139), (1, 150)] if head < 576 else [(35, 37), (1, 130)]
        batch = Batch(backend, lengths, (2, 1), head, dtype, kv_dtype=kv_dtype, value_head=min(head, 512))
        tensors = batch.tensors()
        exact = batch.exact()
        tensors[:6] = map(before_unmapped_page, tensors[:6])
        tensors[7] = 96  # Of three splits, two then loop over tiles, and one has a single tile.
        for step in _plan.prefill_ladder(backend.arch, head):
            if step.lds_bytes > backend.arch.lds_bytes:
                continue
            plan = vllm_rocm.plan_attention(backend.arch.id, head, dtype, kv_dtype, step.lds_bytes)
            assert_attends(batch.run_within(step.lds_bytes, tensors), exact)
            prefill, decode = batch.launches[:2]
            assert (prefill.kernel, prefill.threads, prefill.lds_bytes) == (plan.kernel, plan.threads, plan.lds_bytes)
            if library.TARGET == "sim":  # Also the hazard of fp8 tiles counted at the wrong width.
                assert (prefill.lds_written, decode.lds_written) == (plan.lds_bytes, decode.lds_bytes)
            ran |= {prefill.kernel, decode.kernel}
    name = "bf16" if dtype == BF16 else "f16"
    assert ran == {
        k
        for k in demanded(backend.arch, f"prefill_attention<{name},", f"decode_attention<{name},")
        if f", {head}, " in k and "int8" not in k  # Only `rope_attention` takes those, and test_prompts.py runs each.
    }


@pytest.mark.parametrize("block", [16, 64])
def test_16_and_2_heads_of_256(backend, block):
    batch = Batch(backend, [(45, 45)] if block == 16 else [(20, 130)], (16, 2), block=block)
    assert_attends(batch.run(), batch.exact())


@needs_gpu
@pytest.mark.parametrize("block", [16, 64])
@pytest.mark.parametrize("tokens", [4096, 8192])
def test_long_prefill(one_backend, tokens, block):
    batch = Batch(one_backend, [(tokens, tokens)], (16, 2), block=block)
    tensors = batch.tensors()
    exact = batch.exact(dtype=torch.float32)
    gc.collect()  # Or an earlier test's tensors could be freed during the call.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = batch.run(tensors)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
    assert (out - exact).abs().max() <= 1.6e-2
    assert_attends(out, exact)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": 1},
        {"window": 37},
        {"window": 37, "causal": False},
        {"softcap": 2.0, "scale": 0.4},
        {"scale": -0.1},
        {"scale": 0.0},
        {"sinks": [-torch.inf, 0.5, 6, -3, 60, 2]},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_on_a_batch_that_mixes_prefill_and_decode(backend, options):
    batch = Batch(backend, [(1, 300), (50, 77), (0, 9), (2, 3), (1, 1), (9, 140)], (6, 2), 64, BF16, block=7)
    if "sinks" in options:
        options = {"sinks": torch.tensor(options["sinks"], device=backend.device)}
    out = batch.run(**options)
    assert [launch.kernel.partition("<")[0] for launch in batch.launches][:2] == [
        "prefill_attention",
        "decode_attention",
    ]
    exact = batch.exact(**options)
    assert_attends(out, exact)
    # A low bound on the keys leaves decode few splits, which must then loop.
    assert_attends(batch.run([*batch.tensors()[:7], 96 if "window" not in options else 1], **options), exact)


@pytest.mark.parametrize(
    ("heads", "block"), [((1, 1), 1), ((3, 3), 5), ((7, 1), 16), ((20, 1), 48), ((71, 1), 544)], ids=str
)
@pytest.mark.parametrize("queries", [1, 3, 19])
def test_any_gqa_ratio_and_block_size(backend, heads, block, queries):
    batch = Batch(backend, [(queries, 70), (1, 33)], heads, 64, F16, block)
    assert_attends(batch.run(), batch.exact())


@each_head
def test_long_contexts_are_split_and_merged_in_a_fixed_order(backend, head):
    batch = Batch(backend, [(1, 1500), (1, 0), (1, 40)], (4, 1), head)
    tensors = batch.tensors()
    sinks = backend.randn(4, dtype=BF16)
    out = batch.run(tensors, sinks=sinks)
    decode, merge = batch.launches
    assert decode.blocks == 3 and decode.splits > 4 and merge.kernel == "merge_attention"
    assert_attends(out, batch.exact(sinks=sinks))
    assert_exact(batch.run(tensors, sinks=sinks), out)


@pytest.mark.parametrize("keys", [300, 900, 2700, 11000])
def test_few_and_many_splits_merge(backend, guarded_results, keys):
    batch = Batch(backend, [(1, keys)], (3, 1), 64)
    assert_attends(batch.run(), batch.exact())
    assert batch.launches[-1].kernel == "merge_attention"


@pytest.mark.parametrize("kv_dtype", FP8S, ids=["fn", "fnuz"])
@each_half
def test_an_fp8_cache_with_scales(backend, dtype, kv_dtype):
    batch = Batch(backend, [(40, 50), (1, 300)], (2, 1), 64, dtype, kv_dtype=kv_dtype)
    out = batch.run(k_scale=0.5, v_scale=backend.full((1,), 0.75, torch.float32))
    assert_attends(out, batch.exact(k_scale=0.5, v_scale=0.75))


@pytest.mark.parametrize("queries", [1, 40])
def test_strided_views(backend, guard, queries):
    batch = Batch(backend, [(queries, 50), (1, 20)], (4, 2), 64, F16)
    q, k, v, table, *rest = batch.tensors()
    # K and V interleaved in one buffer with the heads outermost, as vLLM lays them out.
    both = guard(torch.cat([k, v], -1).transpose(1, 2).contiguous(), pad=8).transpose(1, 2)
    out = guard(torch.zeros_like(q), pad=2)
    assert batch.run([guard(q, pad=24), both[..., :64], both[..., 64:], guard(table, pad=3), *rest], out=out) is out
    assert_attends(out, batch.exact())


@pytest.mark.parametrize("queries", [1, 40])
def test_32_bit_offset(backend, queries):
    batch = Batch(backend, [(queries, 48)], (2, 1), 64, F16, block=48)
    q, k, v, table, *rest = batch.tensors()
    far = torch.empty(2**32 + 2 * 48 * 64, dtype=F16, device=backend.device).as_strided(
        (2, 2, 48, 1, 64), (48 * 64, 2**32, 64, 64, 1)
    )
    far[0, 1] = k[table[0, 0]]
    far[1, 1] = v[table[0, 0]]
    assert_attends(batch.run([q, far[0], far[1], torch.ones_like(table), *rest]), batch.exact())


@needs_simulator
@pytest.mark.parametrize("lengths", [[(70, 150)], [(1, 300)]], ids=["prefill", "decode"])
def test_the_order_of_waves_changes_no_bit(backend, lengths):
    batch = Batch(backend, lengths, (2, 1), 256)
    tensors = batch.tensors()
    with vllm_rocm.simulate(backend.arch.id, reverse_waves=True):
        reversed_order = batch.run(tensors)
    assert torch.equal(batch.run(tensors), reversed_order)


@each_half
@pytest.mark.parametrize(("head", "offset"), [(64, 0), (64, 1), (20, 0)])
@pytest.mark.parametrize("kv_dtype", [None, *FP8S], ids=["same", "fn", "fnuz"])
@pytest.mark.differs_by_wave
def test_write_kv_cache(backend, guard, dtype, kv_dtype, head, offset):
    kv_dtype = kv_dtype or dtype
    k, v = (guard(200 * backend.randn(7, 3, head, dtype=dtype), pad=8, offset=offset) for _ in "kv")
    caches = [guard(backend.full((4, 5, 3, head), 1, torch.float32).to(kv_dtype), pad=8) for _ in "kv"]
    slots = torch.tensor(
        [19, -1, 0, 20, 7, 2**31 - 1, 5], device=backend.device, dtype=torch.int32 if offset else torch.int64
    )
    with launching("write_cache") as launches:
        vllm_rocm.write_kv_cache(k, v, *caches, slots, 0.3, backend.full((), 2, torch.float32))
    assert len(launches) == 1 and launches[0].kernel.endswith(", 8>" if (head, offset) == (64, 0) else ", 1>")
    for values, cache, scale in zip((k, v), caches, (0.3, 2), strict=True):
        if kv_dtype != dtype:
            most = torch.finfo(kv_dtype).max
            values = (values.float() / backend.full((), scale, torch.float32)).clamp(-most, most).to(kv_dtype)
        expected = torch.ones(20, 3, head, device=backend.device)
        expected[[19, 0, 7, 5]] = values.float()[::2]
        assert_exact(cache.float().flatten(0, 1), expected)


@pytest.mark.parametrize(("dtype", "kv_dtype"), list(itertools.product(HALVES, FP8S)), ids=str)
def test_every_16_bit_value_saturates_to_fp8_and_every_code_reads_back(backend, dtype, kv_dtype):
    values = torch.arange(-(2**15), 2**15, device=backend.device).to(torch.int16).view(dtype).view(16, 16, 256)
    caches = [torch.zeros(1, 16, 16, 256, device=backend.device).to(kv_dtype) for _ in "kv"]
    OPS.write_kv_cache(values, values, *caches, torch.arange(16, device=backend.device), None, None)
    most = torch.finfo(kv_dtype).max
    assert_exact(caches[1][0].float(), values.float().clamp(-most, most).to(kv_dtype).float())

    batch = Batch(backend, [(1, 1)], (1, 1), 256, dtype, kv_dtype=kv_dtype)
    batch.v[0] = torch.arange(256, device=backend.device).to(torch.uint8).view(kv_dtype).view(1, 1, 256)
    assert_exact(batch.run(), batch.v[0].float())
