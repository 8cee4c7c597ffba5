"""`prepare_sparse` and its caches. tests/vllm/test_flash_next.py checks them against vLLM's own kernel."""

import itertools

import pytest
import torch

from tests.kernels.sparse.test_indexer import assert_rounded_once
from tests.support import PRIVATE, assert_exact, each_half, launching, refused
from vllm_rocm._ops.attention.rope import random_angles, rotated
from vllm_rocm._ops.sparse.prepare import PREPARE_SPARSE

pytestmark = pytest.mark.differs_by_wave
TOKENS = 23
PAGE = 12
POSITIONS = 40
CACHES = ("k_cache", "v_cache", "block_keys", "rings")
# The axis of each of 32 pairs, where the second axis has 11 and the third 9.
AXES = torch.tensor([0, 1, 2] * 9 + [0, 1, 0, 0, 1])


class Layer:
    """Two sequences' projections and positions, and caches that hold NaN."""

    def __init__(self, backend, guard, dtype=torch.bfloat16, head=256, index_head=128, block_size=4, has_images=True):
        def cache(*shape):
            return guard(backend.full(shape, torch.nan, dtype))

        self.device = backend.device
        self.block_size = block_size
        self.heads = backend.randn(2, TOKENS, 7, head, dtype=dtype)
        self.index_heads = backend.randn(2, TOKENS, 3, index_head, dtype=dtype)
        self.weights = [backend.randn(size, dtype=dtype) for size in (head, head, index_head, index_head)]
        self.angles = guard(random_angles(POSITIONS, 64).to(self.device, dtype), pad=1)
        self.places = torch.arange(TOKENS, device=self.device).expand(2, -1)
        self.positions = self.places[..., None].expand(-1, -1, 3)
        if has_images:
            self.positions = torch.randint(POSITIONS, (2, TOKENS, 3), device=self.device)
        self.kv_slots, slots = (torch.randperm(4 * PAGE)[: 2 * TOKENS].view(2, -1).to(self.device) for _ in range(2))
        self.block_slots = slots.masked_fill(self.places % block_size != block_size - 1, -1)
        self.k_cache, self.v_cache = cache(4, 2, PAGE, 2 * head).transpose(1, 2).chunk(2, 3)
        self.block_keys = cache(4, PAGE, 1, index_head)
        self.rings = cache(3, block_size + 4, 1, index_head + 12 * has_images)

    def arguments(self, spans, spare=0):
        """`spans` has each sequence's first and end."""

        def batch(each, padding):
            parts = (own[first:end] for own, (first, end) in zip(each, spans, strict=True))
            return torch.cat([*parts, each.new_full((spare, *each.shape[2:]), padding)])

        q, k, v = batch(self.heads, 1).split([3, 2, 2], 1)
        index_q, index_k = batch(self.index_heads, 1).split([2, 1], 1)
        starts = [0, *itertools.accumulate(end - first for first, end in spans)]
        return {
            **{"q": q, "k": k, "v": v, "index_q": index_q, "index_k": index_k},
            **dict(zip(("q_weight", "k_weight", "index_q_weight", "index_k_weight"), self.weights, strict=True)),
            **{"eps": 0.25, "offset": 1.0, "angles": self.angles, "positions": batch(self.positions, 0).T.contiguous()},
            **{"second_axis_pairs": 11, "third_axis_pairs": 9, "k_cache": self.k_cache, "v_cache": self.v_cache},
            **{"kv_slots": batch(self.kv_slots, -1), "block_keys": self.block_keys},
            **{"block_slots": batch(self.block_slots, -1), "rings": self.rings},
            "ring_table": torch.tensor([[2, 9], [1, 9]], dtype=torch.int32, device=self.device)[:, 0],
            "sequences": batch(torch.arange(2, device=self.device).int()[:, None].expand(-1, TOKENS), 0),
            "places": batch(self.places, -1),
            "cu_seqlens_q": torch.tensor(starts, dtype=torch.int32, device=self.device),
            "block_size": self.block_size,
        }

    def run(self, *spans, spare=0):
        with launching("prepare_sparse"):
            return PREPARE_SPARSE(*self.arguments(spans, spare).values())

    def prepared(self, x, weight, positions):
        x = x.flatten(0, 1).double()
        angles = self.angles.double().gather(0, positions.flatten(0, 1)[:, AXES.repeat(2)])
        return rotated(x * (x.square().mean(-1, keepdim=True) + 0.25).rsqrt() * (1 + weight.double()), angles, False)


def rows_at(cache, slots):
    return cache[slots.flatten() // PAGE, slots.flatten() % PAGE]


@each_half
@pytest.mark.parametrize(("head", "index_head", "block_size", "has_images"), [(256, 128, 4, True), (72, 256, 5, False)])
def test_a_prompt_against_the_formula(backend, guard, guarded_results, dtype, head, index_head, block_size, has_images):
    each = Layer(backend, guard, dtype, head, index_head, block_size, has_images)
    q, index_q = each.run((0, TOKENS), (0, TOKENS), spare=2)
    assert_rounded_once(q[:-2], each.prepared(each.heads[:, :, :3], each.weights[0], each.positions))
    assert_rounded_once(index_q[:-2], each.prepared(each.index_heads[:, :, :2], each.weights[2], each.positions))
    exact_keys = each.prepared(each.heads[:, :, 3:5], each.weights[1], each.positions)
    assert_rounded_once(rows_at(each.k_cache, each.kv_slots), exact_keys)
    assert_exact(rows_at(each.v_cache, each.kv_slots), each.heads[:, :, 5:].flatten(0, 1))
    whole = TOKENS // block_size * block_size
    # In the order of the tokens, as the kernel adds them.
    sums = sum(each.index_heads[:, member:whole:block_size, 2:].float() for member in range(block_size))
    means = (sums.double() / block_size).float().to(dtype)
    exact_keys = each.prepared(means, each.weights[3], each.positions[:, :whole:block_size])
    assert_rounded_once(rows_at(each.block_keys, each.block_slots[:, block_size - 1 :: block_size]), exact_keys)
    assert each.block_keys[..., 0].isfinite().sum() == len(exact_keys)
    assert each.rings[0].isnan().all()


@pytest.mark.parametrize(("block_size", "has_images"), [(4, True), (5, False)])
def test_no_bit_depends_on_the_passes_or_on_rejected_drafts(backend, guard, block_size, has_images):
    """The long passes overwrite the rows of the ring that their first block reads."""
    each = Layer(backend, guard, head=64, block_size=block_size, has_images=has_images)
    each.run((0, TOKENS), (0, TOKENS))
    expected = each.block_keys.nan_to_num()
    each.rings.fill_(torch.nan)
    each.block_keys.fill_(torch.nan)
    edges = [(0, 0), (1, 3), (2, 3), (3, 18), (4, 19), (19, 19), (TOKENS, TOKENS)]
    for firsts, ends in itertools.pairwise(edges):
        heads, positions = each.index_heads, each.positions
        each.index_heads, each.positions = -heads, positions // 2
        each.run(*((first, first + 4) for first in firsts))
        each.index_heads, each.positions = heads, positions
        each.run(*zip(firsts, ends, strict=True), spare=1)
    assert_exact(each.block_keys.nan_to_num(), expected)


@pytest.mark.parametrize("ring_table", [[2, 1], [0, 3], [-1, 2**30]])
def test_slots_rings_and_positions_that_do_not_exist(backend, guard, ring_table):
    each = Layer(backend, guard, head=64)
    for name in CACHES:
        getattr(each, name).zero_()
    each.run((0, 6), (0, 3))
    arguments = each.arguments([(6, 13), (3, 9)], spare=1)
    arguments["ring_table"].copy_(torch.tensor(ring_table))
    arguments["kv_slots"][:3] = torch.tensor([4 * PAGE, -2, 2**32])
    arguments["block_slots"][5] = 4 * PAGE
    arguments["positions"][:, 2] = torch.tensor([-1, POSITIONS, 2**40])
    copies = {name: arguments[name].clone() for name in CACHES}
    expected = PREPARE_SPARSE.reference(*(arguments | copies).values())
    torch.testing.assert_close(PREPARE_SPARSE(*arguments.values()), expected)
    assert_exact(copies.pop("rings").view(torch.int16), each.rings.view(torch.int16))
    torch.testing.assert_close({name: arguments[name] for name in copies}, copies)


def test_a_batch_that_contradicts_itself_stays_inside_its_tensors(backend, guard, guarded_results):
    each = Layer(backend, guard, head=64)
    each.rings.zero_()
    arguments = each.arguments([(6, 13), (3, 9)])
    arguments["index_k"] = guard(arguments["index_k"])
    arguments["sequences"][:3] = torch.tensor([-1, 2, 1])
    arguments["places"][8:11] = torch.tensor([3, 2**40, 0])
    arguments["cu_seqlens_q"].copy_(torch.tensor([-9, 7, 99]))
    PREPARE_SPARSE(*arguments.values())
    assert each.rings[..., :128].isfinite().all()


def test_no_tokens(one_backend, guard):
    arguments = Layer(one_backend, guard).arguments([(3, 3), (0, 0)])
    assert [len(result) for result in PRIVATE.prepare_sparse(*arguments.values())] == [0, 0]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q[..., :60], "q has 3 heads of 60"),
        ("k", lambda k: k[:, :0], "k has 0 heads"),
        ("v", lambda v: v.half(), "v has dtype"),
        ("index_k", lambda k: k[1:], "index_k has shape"),
        ("index_q_weight", lambda weight: weight[:8], "index_q_weight has shape"),
        ("angles", lambda angles: angles.repeat(1, 3), "angles has shape"),
        ("positions", lambda positions: positions[0], "positions has shape"),
        ("third_axis_pairs", lambda _: -1, "the axes have 11 and -1 pairs"),
        ("v_cache", lambda cache: cache[1:], "v_cache has shape"),
        ("kv_slots", lambda slots: slots.int(), "kv_slots has dtype"),
        ("block_keys", lambda keys: keys[:1].expand(2, -1, -1, -1), "overlap"),
        ("rings", lambda rings: rings[..., :132], "rings has shape"),
        ("rings", lambda rings: rings[:, :3], "rings has 3 rows each"),
        ("places", lambda places: places[1:], "places has shape"),
        ("cu_seqlens_q", lambda starts: starts[1:], "cu_seqlens_q has shape"),
    ],
)
def test_bad_arguments_are_refused(one_backend, guard, name, spoil, message):
    arguments = Layer(one_backend, guard).arguments([(0, 5), (0, 4)])
    with refused(message):
        PRIVATE.prepare_sparse(*(arguments | {name: spoil(arguments[name])}).values())
