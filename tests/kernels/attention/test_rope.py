"""`rope_attention`: its rotations against transformers' own, and its attention against the plain op's."""

import pytest
import torch
from transformers.models.glm import modeling_glm
from transformers.models.phi3 import modeling_phi3

import vllm_rocm
from tests.paged import Batch, assert_attends
from tests.support import HALVES, PRIVATE, assert_exact, each_half, launching, refused
from vllm_rocm._ops.attention.rope import ROPE_ATTENTION, random_angles, rotated
from vllm_rocm._ops.core.counters import new_counters

F16, BF16 = HALVES


class Step:
    """The last tokens of a batch's sequences are new, and their slots in the cache hold NaN."""

    def __init__(self, batch, rotated_elements, **changes):
        q, k_cache, v_cache, table, _, lengths, queries, _ = batch.tensors()
        positions = lengths[:, None] - queries + torch.arange(queries, device=q.device)
        slots = (table.gather(1, positions // batch.block) * batch.block + positions % batch.block).flatten().int()
        k, v = (cache.flatten(0, 1)[slots] for cache in (k_cache, v_cache))
        for cache in (k_cache, v_cache):
            cache.flatten(0, 1)[slots] = torch.nan
        self.batch = batch
        self.queries = queries
        self.arguments = {
            **{"q": q, "k": k, "v": v, "gate": None, "angles": random_angles(len(q), rotated_elements).to(q.device)},
            **{"interleaved": False, "q_weight": None, "k_weight": None, "eps": 0.0, "offset": 0.0},
            **{"k_cache": k_cache, "v_cache": v_cache, "block_table": table, "slots": slots, "seq_lens": lengths},
            **{"scale": q.shape[2] ** -0.5, "window": 0, "softcap": 0.0, "sinks": None},
            **{"counters": new_counters(q.device), "cu_seqlens_q": None, "causal": True},
            **{"normalizes_v": False, "q_scales": None, "lists": None, "list_lengths": None, **changes},
        }

    def __getitem__(self, name):
        return self.arguments[name]

    def run(self):
        with launching("decode_attention") as self.launches:
            out = PRIVATE.rope_attention(*self.arguments.values())
        assert not self["counters"].any()
        return out

    def exact(self, q, k, **options):
        """Given the prepared heads."""
        self.batch.q = q
        for keys, new in zip(self.batch.k, k.split(self.queries), strict=True):
            keys[-self.queries :] = new
        return self.batch.exact(**options)

    def prepared(self, name):
        x = self[name].double()
        if (weight := self[f"{name}_weight"]) is not None:
            x = x * (x.square().mean(-1, keepdim=True) + self["eps"]).rsqrt() * (weight.double() + self["offset"])
        return rotated(x, self["angles"].double(), self["interleaved"]).to(self[name].dtype)


@pytest.mark.parametrize(("head", "turning"), [(64, 64), (128, 96), (256, 256), (8, 2), (136, 2)])
@pytest.mark.parametrize("owner", [modeling_phi3, modeling_glm], ids=["halves", "interleaved"])
def test_both_pairings_whole_and_partial(backend, guard, guarded_results, owner, head, turning):
    """With integers, the cache must be exact, and the result that of the plain op on the rotated heads."""
    step = Step(Batch(backend, [(1, 21), (1, 1)], (6, 2), head, F16), turning, scale=2.0**-7)
    qkv = guard(backend.ints(2, 10, head, dtype=F16), pad=1)
    q, k, v = qkv.split([6, 2, 2], 1)
    cosines, sines = backend.ints(2, 2, turning // 2, dtype=torch.float32)
    rotated_q, rotated_k = owner.apply_rotary_pos_emb(q.float(), k.float(), cosines.repeat(1, 2), sines.repeat(1, 2))
    expected = [step[name].clone() for name in ("k_cache", "v_cache")]
    for cache, tokens in zip(expected, (rotated_k.half(), v), strict=True):
        cache.flatten(0, 1)[step["slots"]] = tokens
    step.arguments |= {"q": q, "k": k, "v": v, "interleaved": owner is modeling_glm}
    step.arguments |= {"angles": guard(torch.cat([cosines, sines], 1), pad=1)}
    step.arguments |= {name: guard(step[name], pad=8) for name in ("k_cache", "v_cache")}
    out = step.run()
    assert len(step.launches) == 1
    assert_exact(step["k_cache"], expected[0])
    assert_exact(step["v_cache"], expected[1])
    sequences = step["block_table"], torch.arange(3, device=backend.device), step["seq_lens"], 1, 21
    assert_exact(out, vllm_rocm.paged_attention(rotated_q.half(), *expected, *sequences, scale=2.0**-7))


@each_half
@pytest.mark.parametrize("head", [64, 128, 256])
@pytest.mark.parametrize("merges_itself", [True, False], ids=["one launch", "two"])
def test_norms_gate_sinks_and_softcap_over_several_splits(backend, guarded_results, dtype, head, merges_itself):
    batch = Batch(backend, [(1, 97), (1, 64), (1, 5)], (4, 1), head, dtype, block=1)
    q_weight, k_weight = backend.randn(2, head, dtype=dtype) / 4
    norms = {"q_weight": q_weight, "k_weight": k_weight, "eps": 0.1, "offset": 1.0}
    options = {"softcap": 3.0, "sinks": backend.randn(4, dtype=torch.float32)}
    step = Step(batch, head // 4, gate=backend.randn(3, 4, head, dtype=dtype), **norms, **options)
    step.arguments["counters"] = step["counters"][: 3 if merges_itself else 2]
    out = step.run()
    assert step.launches[0].splits == 4 and len(step.launches) == (1 if merges_itself else 2)
    assert_attends(out, step.exact(step.prepared("q"), step.prepared("k"), **options) * step["gate"].double().sigmoid())


@pytest.mark.parametrize(("head", "queries"), [(72, 1), (256, 3), (264, 1), (512, 2)])
def test_a_norm_of_v_scales_of_q_and_a_second_layer_on_the_same_cache(backend, guard, head, queries):
    batch = Batch(backend, [(queries, 21), (queries, 3)], (4, 2), head, BF16, block=1)
    scales = guard(torch.tensor([[0.5], [2.0]], device=backend.device).repeat(queries, 1))
    step = Step(batch, head, eps=0.1, normalizes_v=True, q_scales=scales)
    step.arguments["v"] = 3 * step["v"]
    normed = torch.nn.functional.rms_norm(step["v"].double(), [head], eps=0.1)
    out = step.run()
    assert (step.launches[0].kernel.startswith("rope_and_cache")) == (head > 256 or queries > 2)
    cached = step["v_cache"].flatten(0, 1)[step["slots"]]
    torch.testing.assert_close(cached.double(), normed, rtol=2**-8, atol=0)
    for values, new in zip(batch.v, cached.split(queries), strict=True):
        values[-queries:] = new
    assert_attends(out, step.exact(step.prepared("q") * scales[:, None].to(BF16), step.prepared("k")))
    step.arguments |= {"k": None, "v": None}
    assert_exact(step.run(), out)


@pytest.mark.parametrize("window", [0, 3, 70])
@pytest.mark.parametrize(("queries", "heads"), [(1, (40, 1)), (3, (2, 2)), (8, (5, 1)), (8, (9, 1))], ids=str)
def test_new_keys_on_both_sides_of_a_tiles_edge_reach_the_splits_that_read_them(backend, queries, heads, window):
    lengths = [(queries, keys) for keys in (queries, 33, 98, 132)]
    step = Step(Batch(backend, lengths, heads, 64, BF16), 64, window=window)
    exact = step.exact(step.prepared("q"), step.prepared("k"), window=window or None)
    assert_attends(step.run(), exact)
    assert step["k_cache"].flatten(0, 1)[step["slots"]].isfinite().all()


@pytest.mark.parametrize("slot", [-1, 2**31 - 1])
def test_a_slot_outside_the_cache_is_skipped(backend, guard, slot):
    step = Step(Batch(backend, [(1, 9)], (2, 1), 64, F16), 64)
    before = [step[name].nan_to_num(1.0) for name in ("k_cache", "v_cache")]
    step.arguments |= {"k_cache": guard(before[0]), "v_cache": guard(before[1])}
    step["slots"].fill_(slot)
    assert step.run().isfinite().all()
    assert_exact(step["k_cache"], before[0])
    assert_exact(step["v_cache"], before[1])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda step: step["q"][:3], "3 tokens of 2 sequences; expected the same number of each"),
        ("k", lambda step: step["q"], "k has shape"),
        ("v", lambda step: step["v"].float(), "v has dtype"),
        ("v", lambda step: None, "k came alone"),
        ("q_scales", lambda step: step["angles"], "q_scales has shape"),
        ("gate", lambda step: step["k"], "gate has shape"),
        ("angles", lambda step: step["angles"].repeat(1, 2), "even size from 2 to 8"),
        ("q_weight", lambda step: step["q"][0, 0, :4], "q_weight"),
        ("v_cache", lambda step: step["k_cache"], "k_cache"),
        ("slots", lambda step: step["slots"][:2], "slots"),
        ("counters", lambda step: step["counters"].long(), "counters has dtype"),
        ("counters", lambda step: step["seq_lens"], "counters"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    step = Step(Batch(one_backend, [(2, 9), (2, 3)], (2, 1), 8, F16), 8)
    with refused(message):
        PRIVATE.rope_attention(*(step.arguments | {name: spoil(step)}).values())


def test_a_prompt_goes_to_torch(one_backend):
    step = Step(Batch(one_backend, [(17, 20)], (2, 1), 8, F16), 8)
    with vllm_rocm.trace() as calls:
        out = ROPE_ATTENTION(*step.arguments.values())
    assert [call.op for call in calls] == ["torch"]
    assert_attends(out, step.exact(step.prepared("q"), step.prepared("k")))
