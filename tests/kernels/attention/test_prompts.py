"""Attention for prompts: RoPE in a launch of its own, keys that are split among workgroups, and the int8 cache."""

import pytest
import torch

from tests.paged import Batch, assert_attends
from tests.support import HALVES, PRIVATE, assert_exact, demanded, each_half, launching, refused
from vllm_rocm._ops.attention import int8_rows
from vllm_rocm._ops.attention.rope import random_angles, rotated
from vllm_rocm._ops.core.counters import new_counters

F16, BF16 = HALVES


class Chunk:
    """The last tokens of a batch's sequences are new. `padding` rows of NaN follow them."""

    def __init__(self, batch, *, is_int8=False, is_step=False, padding=0, turns=True, **changes):
        q, k_cache, v_cache, table, starts, lengths, *_ = batch.tensors()
        positions = [torch.arange(keys - queries, keys, device=q.device) for queries, keys in batch.lengths]
        slots = torch.cat(
            [row[at // batch.block] * batch.block + at % batch.block for row, at in zip(table, positions, strict=True)]
        )
        k, v = (cache.flatten(0, 1)[slots] for cache in (k_cache, v_cache))
        for cache in (k_cache, v_cache):
            cache.flatten(0, 1)[slots] = torch.nan
        if is_int8:
            k_cache, v_cache = map(int8_rows.encoded, (k_cache, v_cache))
        q, k, v = (torch.cat([each, each.new_full((padding, *each.shape[1:]), torch.nan)]) for each in (q, k, v))
        angles = random_angles(len(q), q.shape[2]) if turns else torch.tensor([1.0, 0.0]).repeat(len(q), 1)
        self.batch = batch
        self.slots = slots
        self.arguments = {
            **{"q": q, "k": k, "v": v, "gate": None, "angles": angles.to(q.device), "interleaved": False},
            **{"q_weight": None, "k_weight": None, "eps": 0.0, "offset": 0.0, "k_cache": k_cache, "v_cache": v_cache},
            **{
                "block_table": table,
                "slots": torch.cat([slots, slots.new_full((padding,), -1)]).int(),
                "seq_lens": lengths,
            },
            **{
                "scale": q.shape[2] ** -0.5,
                "window": 0,
                "softcap": 0.0,
                "sinks": None,
                "counters": new_counters(q.device),
            },
            **{"cu_seqlens_q": None if is_step else starts, "causal": True},
            **{"normalizes_v": False, "q_scales": None, "lists": None, "list_lengths": None, **changes},
        }

    def run(self):
        with launching() as launches:
            out = PRIVATE.rope_attention(*self.arguments.values())
        self.launches = {launch.kernel.partition("<")[0]: launch for launch in launches}
        return out[: len(self.slots)]

    def exact(self, **options):
        batch = self.batch
        q, k = (rotated(self.arguments[name].double(), self.arguments["angles"].double(), False) for name in "qk")
        batch.q = q[: len(self.slots)].to(batch.q.dtype)
        for (queries, keys), start, held in zip(batch.lengths, batch.starts, batch.k, strict=False):
            held[keys - queries :] = k[start : start + queries]
        if self.arguments["k_cache"].dtype == torch.int8:
            batch.k, batch.v = (
                [int8_rows.decoded(int8_rows.encoded(each), each.dtype) for each in kind] for kind in (batch.k, batch.v)
            )
        return batch.exact(**options)


@each_half
@pytest.mark.parametrize("head", [64, 128, 256])
def test_a_padded_batch_with_a_gate_and_an_empty_sequence(backend, guarded_results, dtype, head):
    batch = Batch(backend, [(35, 56), (0, 5), (1, 33)], (4, 2), head, dtype, block=1)
    gate = backend.randn(40, 4, head, dtype=dtype)
    chunk = Chunk(batch, padding=4, gate=gate)
    out = chunk.run()
    assert {"rope_and_cache", "prefill_attention", "decode_attention"} <= chunk.launches.keys()
    assert_attends(out, chunk.exact() * gate[:36].double().sigmoid())


@pytest.mark.parametrize("options", [{}, {"window": 790}, {"softcap": 2.0}], ids=["plain", "window", "softcap"])
def test_a_few_queries_split_a_long_cache(backend, guarded_results, options):
    """The second sequence is decode's, and the third leaves most splits without a key."""
    batch = Batch(backend, [(35, 1030), (1, 300), (20, 21)], (2, 1), 64, BF16)
    options = options | {"sinks": backend.randn(2, dtype=torch.float32)}
    gate = backend.randn(59, 2, 64, dtype=BF16)
    chunk = Chunk(batch, padding=3, gate=gate, **options)
    out = chunk.run()
    assert chunk.launches["prefill_attention"].splits >= 3
    assert_attends(out, chunk.exact(**options) * gate[:56].double().sigmoid())


@pytest.mark.parametrize(
    ("head", "value_head", "kv_dtype"), [(128, 0, torch.float8_e4m3fn), (256, 0, None), (576, 512, None)]
)
def test_the_public_op_splits_them_too(backend, guarded_results, head, value_head, kv_dtype):
    batch = Batch(backend, [(66, 770)], (1, 1), head, F16, kv_dtype=kv_dtype, value_head=value_head)
    out = batch.run()
    assert [launch.splits for launch in batch.launches] == [3, 1] and batch.launches[1].kernel == "merge_attention"
    assert_attends(out, batch.exact())


def test_an_image_sees_all_of_itself_and_its_window_of_the_past(backend):
    """With scores of zero and one-hot values, a row shows which keys it saw."""
    batch = Batch(backend, [(20, 50)], (4, 1), 64, F16)
    batch.q.zero_()
    batch.v[0].copy_(torch.eye(50, 64)[:, None])
    seen = Chunk(batch, causal=False, window=8).run()[:, 0, :50] > 0
    keys = torch.arange(50, device=seen.device)
    assert torch.equal(seen, keys > keys[30:, None] - 8)


@each_half
@pytest.mark.parametrize("head", [24, 64, 128, 256])
@pytest.mark.parametrize("is_step", [True, False], ids=["step", "prompt"])
def test_an_int8_cache(backend, guard, guarded_results, dtype, head, is_step):
    """The kernel's rows are torch's to the bit, and attention over them is that over their values."""
    batch = Batch(backend, [(1, 170), (1, 3)] if is_step else [(34, 110), (1, 40)], (4, 2), head, dtype, block=1)
    for keys in batch.k:
        keys[..., -1] *= 4
    chunk = Chunk(batch, is_int8=True, is_step=is_step, turns=False)
    chunk.arguments |= {name: guard(chunk.arguments[name]) for name in ("k_cache", "v_cache")}
    out = chunk.run()
    name = "bf16" if dtype == BF16 else "f16"
    kinds = ["decode"] if is_step else ["decode", "prefill"]
    expected = demanded(backend.arch, *(f"{kind}_attention<{name}, int8, {max(head, 64)}," for kind in kinds))
    assert {chunk.launches[f"{kind}_attention"].kernel for kind in kinds} == expected
    for name in "kv":
        assert_exact(
            chunk.arguments[f"{name}_cache"].flatten(0, 1)[chunk.slots], int8_rows.encoded(chunk.arguments[name])
        )
    assert_attends(out, chunk.exact())


@pytest.mark.parametrize("keys", [32, 33, 97, 5200])
def test_int8_decode_refills_its_tiles_in_any_number_of_turns(backend, keys):
    batch = Batch(backend, [(1, keys)] * (1 if keys > 100 else 40), (1, 1), 64, BF16, block=1)
    chunk = Chunk(batch, is_int8=True, is_step=True, turns=False)
    assert_attends(chunk.run(), chunk.exact())


@pytest.mark.parametrize(("dtype", "value"), [(F16, 65504.0), (F16, 2.0**-14), (BF16, 1e30), (BF16, 1e-30), (F16, 0.0)])
def test_int8_keeps_the_range_and_an_outlier_spoils_only_its_own_scale(backend, dtype, value):
    batch = Batch(backend, [(1, 1)], (1, 1), 64, dtype, block=1)
    batch.v[0].fill_(1.0)
    batch.v[0][..., :8] = batch.v[0][..., 32:40] = -value
    out = Chunk(batch, is_int8=True, is_step=True, turns=False).run()
    torch.testing.assert_close(out, batch.v[0], rtol=1 / 127, atol=0)


def test_a_nan_survives_in_an_int8_cache(backend):
    batch = Batch(backend, [(1, 1)], (1, 1), 64, BF16, block=1)
    batch.v[0][..., 5] = torch.nan
    assert not Chunk(batch, is_int8=True, is_step=True, turns=False).run()[0, 0, 5].isfinite()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("cu_seqlens_q", lambda arguments: arguments["seq_lens"], "cu_seqlens_q"),
        ("k_cache", lambda arguments: arguments["k_cache"][..., :8], r"k_cache has shape .* 16\]"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    arguments = Chunk(Batch(one_backend, [(2, 9)], (2, 1), 8, F16, block=1), is_int8=True).arguments
    with refused(message):
        PRIVATE.rope_attention(*(arguments | {name: spoil(arguments)}).values())


def test_an_int8_cache_with_larger_blocks_is_refused(one_backend):
    with refused("an int8 cache has blocks of 16 tokens"):
        Chunk(Batch(one_backend, [(2, 9)], (2, 1), 8, F16, block=16), is_int8=True).run()
