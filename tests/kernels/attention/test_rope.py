"""`rope_and_cache` against transformers' own rotations."""

import pytest
import torch
from transformers.models.glm import modeling_glm
from transformers.models.phi3 import modeling_phi3

from tests.support import PRIVATE, launching, refused

F16 = torch.float16


@pytest.mark.parametrize(("head", "rotated"), [(64, 64), (128, 96), (256, 256), (2, 2), (130, 2)])
@pytest.mark.parametrize("owner", [modeling_phi3, modeling_glm], ids=["halves", "interleaved"])
@pytest.mark.differs_by_wave
def test_both_pairings_whole_and_partial(backend, guard, owner, head, rotated):
    qkv = guard(backend.ints(3, 7, head, dtype=F16), pad=1)
    cosines, sines = backend.ints(2, 3, rotated // 2, dtype=torch.float32)
    caches = [guard(backend.full((2, 3, 2, head), 9, F16), pad=3) for _ in range(2)]
    slots = torch.tensor([4, 6, 0], dtype=torch.int32, device=backend.device)
    angles = guard(torch.cat([cosines, sines], 1), pad=1)
    with launching("rope_and_cache"):
        got = PRIVATE.rope_and_cache(qkv, angles, owner is modeling_glm, None, None, 0.0, 0.0, *caches, slots, False)
    q, k, v = qkv.float().split([3, 2, 2], 1)
    q, k = owner.apply_rotary_pos_emb(q, k, cosines.repeat(1, 2), sines.repeat(1, 2))
    assert torch.equal(got.float(), q)
    for cache, tokens in zip(caches, (k, v), strict=True):
        expected = torch.full((6, 2, head), 9.0, device=backend.device)
        expected[[4, 0]] = tokens[[0, 2]]
        assert torch.equal(cache.flatten(0, 1).float(), expected)


def test_bad_arguments_are_refused(one_backend):
    def call(qkv=None, angles=None, weight=None, v_cache=None):
        qkv = ones(1, 3, 8) if qkv is None else qkv
        angles = ones(1, 8).float() if angles is None else angles
        v_cache = ones(1, 1, 1, 8) if v_cache is None else v_cache
        PRIVATE.rope_and_cache(qkv, angles, False, weight, None, 0.0, 0.0, k_cache, v_cache, ones(1).int(), False)

    def ones(*shape):
        return one_backend.full(shape, 1, F16)

    k_cache = ones(1, 1, 1, 8)
    with refused("more than twice"):
        call(qkv=ones(1, 2, 8))
    with refused("even size from 2 to 8"):
        call(angles=ones(1, 10).float())
    with refused("q_weight"):
        call(weight=ones(4))
    with refused("k_cache"):
        call(v_cache=k_cache)
