"""Attention over each query's own list. Every token that no list names holds NaN."""

import pytest
import torch

import vllm_rocm
from tests.paged import Batch, assert_attends
from tests.support import PRIVATE, assert_exact, each_half, launching, refused, rows_far_apart
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.sparse.attention import SPARSE_ATTENTION


class Listed:
    """Each query has so many of its own sequence's tokens, among entries of -1."""

    def __init__(self, backend, counts, width, keys=150, page_size=20, **sizes):
        self.batch = Batch(backend, [(1, count) for count in counts], **sizes)
        device = backend.device
        pages = -(-keys // page_size)
        table = torch.randperm(len(counts) * pages, device=device).view(len(counts), -1)
        sequences = torch.randperm(len(counts), device=device)
        indices = torch.full((len(counts), width), -1, device=device)
        k, v = (
            torch.full((table.numel(), page_size, *each[0].shape[1:]), torch.nan, device=device)
            for each in (self.batch.k, self.batch.v)
        )
        for query, count in enumerate(counts):
            positions = torch.randperm(keys, device=device)[:count]
            indices[query, torch.randperm(width, device=device)[:count]] = positions
            for cache, rows in ((k, self.batch.k), (v, self.batch.v)):
                cache[table[sequences[query], positions // page_size], positions % page_size] = rows[query].float()
        q = self.batch.q
        self.arguments = {
            **{"out": q.new_full((*q.shape[:2], v.shape[3]), torch.nan), "q": q},
            **{"k_cache": k.to(self.batch.kv_dtype), "v_cache": v.to(self.batch.kv_dtype), "indices": indices.int()},
            **{"block_table": table.int(), "sequences": sequences.int(), "scale": q.shape[2] ** -0.5, "softcap": 0.0},
            **{"sinks": None, "gate": None, "counters": new_counters(device)},
        }

    def __getitem__(self, name):
        return self.arguments[name]

    def run(self):
        with launching("decode_attention"), vllm_rocm.trace() as calls:
            SPARSE_ATTENTION(*self.arguments.values())
        assert [call.op for call in calls] == ["sparse_attention"]
        assert not self["counters"].any()
        return self["out"]


@each_half
def test_views_of_one_pool_with_a_gate(backend, guard, guarded_results, dtype):
    """As vLLM has them: K and V share a row, and pages are further apart than they are long."""
    listed = Listed(backend, [100, 0, 1, 33], 131, heads=(12, 2), dtype=dtype)
    pool = guard(torch.cat([listed["k_cache"], listed["v_cache"]], 3), strides=(21 * 1024 + 8, 1024, 512, 1))
    heads = guard(torch.stack([listed["q"], torch.randn_like(listed["q"])], 2))
    listed.arguments |= {"k_cache": pool[..., :256], "v_cache": pool[..., 256:], "q": heads[:, :, 0]}
    listed.arguments |= {"gate": heads[:, :, 1], **{name: guard(listed[name], pad=2) for name in ("out", "indices")}}
    assert_attends(listed.run(), listed.batch.exact() * heads[:, :, 1].double().sigmoid())


def test_a_latent_cache(backend):
    listed = Listed(backend, [40, 3], 40, heads=(20, 1), head=576, value_head=512)
    listed.batch.v = [keys[..., :512] for keys in listed.batch.k]
    listed.arguments["v_cache"] = listed["k_cache"][..., :512]
    assert_attends(listed.run(), listed.batch.exact())


@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn])
def test_narrow_values_sinks_a_softcap_and_unlike_strides(one_backend, kv_dtype):
    listed = Listed(one_backend, [70, 9], 70, heads=(3, 3), head=192, value_head=128, kv_dtype=kv_dtype)
    options = {"softcap": 1.5, "sinks": one_backend.randn(3, dtype=torch.float32)}
    listed.arguments |= options | {"v_cache": listed["v_cache"].transpose(0, 1).contiguous().transpose(0, 1)}
    assert_attends(listed.run(), listed.batch.exact(**options))


@pytest.mark.differs_by_wave
def test_a_full_list_of_the_published_width(backend):
    listed = Listed(backend, [2051, 1500], 2051, keys=2400, page_size=784, heads=(1, 1), head=64)
    assert_attends(listed.run(), listed.batch.exact())


def test_sparse_equals_dense_below_its_budget(backend):
    """To the bit, where the dense call has tables of the same width."""
    q = backend.randn(6, 4, 64, dtype=torch.bfloat16)
    k, v = backend.randn(2, 2, 99, 2, 64, dtype=torch.bfloat16)
    lengths = torch.tensor([1, 32, 33, 97, 98, 99], device=backend.device)
    positions = torch.arange(99, device=backend.device)
    out = torch.empty_like(q)
    indices = positions.where(positions < lengths[:, None], -1)
    with launching("list_slots"):
        SPARSE_ATTENTION(out, q, k, v, indices, None, None, 0.125, 0.0, None, None, new_counters(q.device)[:0])
    numbers = torch.arange(7, device=backend.device)
    assert_exact(out, vllm_rocm.paged_attention(q, k, v, numbers[:6, None] // 3, numbers, lengths, 1, 99))


@pytest.mark.parametrize("run", [SPARSE_ATTENTION, SPARSE_ATTENTION.reference], ids=["kernel", "reference"])
def test_entries_that_name_no_token_are_skipped(one_backend, guard, run):
    listed = Listed(one_backend, [20, 20, 0, 0], 24, head=64)
    table = torch.nn.functional.pad(listed["block_table"], (0, 2), value=-1)
    table[:, -1] = len(listed["k_cache"])
    for row in listed["indices"][:2]:
        row[row < 0] = torch.tensor([-9, 160, 199, 2**31 - 1], dtype=torch.int32, device=row.device)
    listed["indices"][2:] = 0
    listed["sequences"][2:] = torch.tensor([-1, 4])
    listed.arguments |= {"block_table": guard(table), **{name: guard(listed[name]) for name in ("k_cache", "v_cache")}}
    run(*listed.arguments.values())
    assert_attends(listed["out"], listed.batch.exact())


def test_offsets_are_64_bit(one_backend):
    listed = Listed(one_backend, [9, 12], 12, keys=20, head=64)
    for name in ("k_cache", "v_cache"):
        listed.arguments[name] = rows_far_apart(listed[name].flatten(1)).view(listed[name].shape)
    assert_attends(listed.run(), listed.batch.exact())


def test_no_queries_no_entries_and_no_pages(one_backend):
    listed = Listed(one_backend, [3, 4], 5, head=64)
    none = {name: listed[name][:0] for name in ("out", "q", "indices", "sequences")}
    SPARSE_ATTENTION(*(listed.arguments | none).values())
    for changes in ({"indices": listed["indices"][:, :0]}, {name: listed[name][:0] for name in ("k_cache", "v_cache")}):
        listed["out"].fill_(torch.nan)
        SPARSE_ATTENTION(*(listed.arguments | changes).values())
        assert not listed["out"].any()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("out", lambda out: out[..., :8], "out has shape"),
        ("q", lambda q: q[:, :3], "q has 3 heads"),
        ("k_cache", lambda cache: cache[0], "k_cache has shape"),
        ("v_cache", lambda cache: cache[1:], "v_cache has shape"),
        ("indices", lambda indices: indices[1:], "indices has shape"),
        ("indices", lambda indices: indices.float(), "indices has dtype"),
        ("block_table", lambda table: table[0], "block_table has shape"),
        ("sequences", lambda sequences: sequences[1:], "sequences has shape"),
        ("scale", lambda _: torch.nan, "scale is nan"),
        ("softcap", lambda _: -1.0, "softcap -1"),
        ("gate", lambda gate: gate[:, :1], "gate has shape"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    listed = Listed(one_backend, [3, 4], 5, head=64)
    listed.arguments["gate"] = listed["q"]
    with refused(message):
        SPARSE_ATTENTION(*(listed.arguments | {name: spoil(listed[name])}).values())


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((3, 4, 4, 1), "same number"), ((-1, 4, 4, 1), "-1 pages"), ((2, 4, 2**30, 1), "steps"), ((2, 4, 4, -1), "steps")],
)
def test_the_raw_op_refuses_slots_that_it_cannot_number(one_backend, sizes, message):
    with refused(message):
        PRIVATE.list_slots(torch.zeros(2, 5, dtype=torch.int32, device=one_backend.device), None, None, *sizes)
