"""`rope_attention` on a prompt whose tokens have lists: under masks, or with each list as a block table."""

import pytest
import torch

from tests.kernels.attention.test_prompts import Chunk
from tests.paged import Batch, assert_attends
from tests.support import HALVES, refused
from vllm_rocm._ops.attention.rope import ROPE_ATTENTION
from vllm_rocm._ops.core import verify

F16, BF16 = HALVES


def listed_chunk(backend, lengths, width, dtype=BF16, heads=(3, 1), **options):
    """Its tables ascend, as the fused decoder's do. The first list is empty, and the others have any length."""
    chunk = Chunk(Batch(backend, lengths, heads, 256, dtype, block=1), padding=2, turns=False, **options)
    arguments = chunk.arguments
    old = arguments["block_table"]
    table = torch.arange(old.numel(), dtype=torch.int32, device=old.device).view(-1, len(old)).T.contiguous()
    for name in ("k_cache", "v_cache"):
        arguments[name] = arguments[name][old.T.flatten().long()]
    lists = table.new_full((len(arguments["q"]), width), -1)
    tokens = [(row, keys - i) for row, (count, keys) in zip(table, lengths, strict=True) for i in range(count)[::-1]]
    for token, (row, seen) in enumerate(tokens):
        arguments["slots"][token] = row[seen - 1]
        count = min(seen, width if token % 2 else int(torch.randint(width, ())) * (token > 0))
        lists[token, :count] = row[torch.randperm(seen)[:count].sort().values]
    arguments |= {"block_table": table, "lists": lists, "list_lengths": (lists >= 0).sum(1).int()}
    arguments["gate"] = torch.randn_like(arguments["q"])
    return chunk


def check(chunk):
    arguments = tuple(chunk.arguments.values())
    exact, *_ = verify.outputs_of(ROPE_ATTENTION, ROPE_ATTENTION.reference, verify.widened(arguments))
    assert_attends(chunk.run(), exact[: len(chunk.slots)])


@pytest.mark.parametrize(
    ("dtype", "is_int8"),
    [(BF16, False), (BF16, True), *(pytest.param(F16, each, marks=pytest.mark.slow) for each in (False, True))],
)
def test_a_prompt_a_token_and_an_empty_sequence(backend, guarded_results, dtype, is_int8):
    chunk = listed_chunk(backend, [(47, 101), (0, 5), (1, 70)], 35, dtype, is_int8=is_int8)
    check(chunk)
    masked = ["mask_lists", "masked_prefill"] if backend.arch.has_matrix else ["decode_attention"]
    assert list(chunk.launches) == ["rope_and_cache", *masked]


def test_masks_of_more_words_than_threads_and_keys_that_are_split(backend):
    """The lists are wide enough for masks on the card with the least arithmetic for its bandwidth."""
    chunk = listed_chunk(backend, [(16, 4200)], 1400, heads=(1, 1))
    check(chunk)
    assert not backend.arch.has_matrix or chunk.launches["masked_prefill"].splits > 1


def test_far_beyond_the_budget_each_list_is_a_table(one_backend):
    chunk = listed_chunk(one_backend, [(20, 300)], 11)
    check(chunk)
    assert list(chunk.launches) == ["rope_and_cache", "decode_attention"]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("lists", lambda lists: lists[1:], "lists has shape"),
        ("lists", lambda lists: lists.long(), "lists has dtype"),
        ("list_lengths", lambda _: None, "came alone"),
        ("list_lengths", lambda lengths: lengths[1:], "list_lengths has shape"),
        ("window", lambda _: 4, "a window of 4"),
        ("causal", lambda _: False, "causal 0"),
    ],
)
def test_bad_lists_are_refused(one_backend, name, spoil, message):
    chunk = listed_chunk(one_backend, [(3, 9)], 4)
    with refused(message):
        ROPE_ATTENTION(*(chunk.arguments | {name: spoil(chunk.arguments[name])}).values())
