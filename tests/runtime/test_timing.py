import pytest

from vllm_rocm._runtime import cards, timing

MIB = 2**20


@pytest.mark.parametrize(
    ("arch", "nbytes", "copies"),
    [
        ("gfx942", 32 * MIB, 32),
        ("gfx950", 32 * MIB, 32),
        ("gfx1030", 32 * MIB, 16),
        ("sm_90", 32 * MIB, 9),
        ("gfx942", 4096 * MIB, 2),
        ("gfx942", 1024, 200),
    ],
)
def test_the_rotation_outgrows_the_cards_cache(arch, nbytes, copies):
    assert timing.copies_for(nbytes, cards.Card(cards.ARCHS[arch], arch)) == copies
