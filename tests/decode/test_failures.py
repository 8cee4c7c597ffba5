"""After a call fails, the model and the user's cache still work."""

import copy
import re

import pytest
import torch
import transformers

from tests.decode.cases import MIXED
from tests.generation import assert_as_accurate, assert_same_cache, fused, logits_of, pair, prompt
from tests.support import needs_gpu
from vllm_rocm._decode import memory
from vllm_rocm._decode.blocks.projection import Projection
from vllm_rocm._decode.cache import model_cache, paged, window
from vllm_rocm._decode.replay import replayer

PLACES = {
    "adopting": (paged.PagedCache, "fill", 0),
    "growing": (paged.PagedCache, "resize", 3),
    "in the first chunk": (Projection, "apart", 1),
    "in a later chunk": (Projection, "apart", 3),
    "in the first step": (Projection, "apart", 5),
}


def failing_after(patch, owner, name, survived, error):
    original = getattr(owner, name)
    calls = iter(range(1000))

    def failing(*args, **kwargs):
        if next(calls) == survived:
            raise error
        return original(*args, **kwargs)

    patch.setattr(owner, name, failing)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("past", [0, 8])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("family", "changes"), [("Gemma3Text", MIXED), ("Qwen3_5Text", {})], ids=["window", "recurrent"]
)
def test_the_cache_stays_true(one_backend, monkeypatch, family, changes, place, past, error):
    if place == "adopting" and not past:
        pytest.skip("an empty cache has nothing to adopt")
    monkeypatch.setattr(model_cache, "_MAX_GROWTH", 1)
    monkeypatch.setattr(window, "_SPARE_PLACES", 2)
    model, stock = pair(family, one_backend.device, torch.float16, **changes)
    ids = prompt(one_backend.device, 1, past + 7)
    options = {"prefill_chunk_size": 4, "sequence_bias": [[[5], 1e4]]}
    expected = logits_of(copy.deepcopy(model), ids, new_tokens=3)
    own = stock(ids[:, :past]).cache if past else transformers.DynamicCache(config=model.config)
    with pytest.MonkeyPatch.context() as patch:
        failing_after(patch, *PLACES[place], error)
        with pytest.raises(error):
            model.generate(ids, max_new_tokens=12, past_key_values=own, **options)
    length = int(own.get_seq_length())
    if "chunk" in place and not (changes and past and "later" in place):
        assert length == past
    tokens = torch.nn.functional.pad(ids, (0, 13), value=5)
    if length:
        assert_same_cache(own, stock(tokens[:, :length]).cache)
    assert_as_accurate(fused(model, tokens[:, : length + 3], past_key_values=own), stock)
    assert torch.equal(logits_of(model, ids, new_tokens=3), expected)


def test_an_interrupt_while_a_recurrent_step_starts_empties_the_cache(one_backend, monkeypatch):
    model, stock = pair("Qwen3Next", one_backend.device)
    ids = prompt(one_backend.device)
    own = transformers.DynamicCache(config=model.config)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), pytest.warns(match="cache was emptied"):
        failing_after(patch, replayer.RecordedPass, "start", 0, KeyboardInterrupt)
        model.generate(ids, max_new_tokens=4, past_key_values=own)
    assert own.get_seq_length() == 0
    assert_as_accurate(fused(model, ids, past_key_values=own), stock)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("moe: out of memory on cpu")], ids=["torch", "op"]
)
def test_the_error_says_how_many_tokens_would_fit(one_backend, monkeypatch, error):
    model, _ = pair(device=one_backend.device)
    position_bytes = 2 * 2 * 2 * 64 * 2
    monkeypatch.setattr(memory, "free_bytes", lambda _: memory._PASS_BYTES + 3000 * position_bytes)
    failing_after(monkeypatch, paged.PagedCache, "resize", 0, error)
    with pytest.raises(torch.OutOfMemoryError, match="at 5000 tokens in each of 1 sequences. About 1488 would fit"):
        model.generate(prompt(one_backend.device, 1, 5000), max_new_tokens=1)


def test_a_users_cache_gives_back_what_a_failed_call_reserved(one_backend, monkeypatch):
    model, stock = pair(device=one_backend.device)
    first = fused(model, prompt(one_backend.device), 2)
    held = [layer.keys.untyped_storage().nbytes() for layer in copy.deepcopy(first.cache).layers]
    ids = torch.cat([first.sequences, prompt(one_backend.device, 1, 5000)], 1)
    failing_after(monkeypatch, paged.PagedCache, "resize", 1, torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError, match="The cache holds 8"):
        model.generate(ids, max_new_tokens=1, past_key_values=first.cache)
    assert [layer.keys.untyped_storage().nbytes() for layer in first.cache.layers] == pytest.approx(held, rel=0.01)
    assert_as_accurate(fused(model, ids[:, :12], past_key_values=first.cache), stock)


@pytest.mark.parametrize(("survived", "message"), [(0, "no more tokens would fit"), (3, r"About \d+ would fit")])
def test_the_error_says_so_for_a_plain_cache_too(one_backend, monkeypatch, survived, message):
    model, stock = pair(device=one_backend.device)
    ids = prompt(one_backend.device, 1, 5000)
    own = stock(ids[:, :9]).cache
    failing_after(monkeypatch, paged.PagedCache, "resize", survived, torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError, match=f"{message}. The cache holds 9"):
        model.generate(ids, max_new_tokens=1, cache=own)


@needs_gpu
def test_so_many_tokens_do_fit():
    model, _ = pair(device="cuda", num_hidden_layers=16, num_attention_heads=16, num_key_value_heads=16, head_dim=256)
    first = fused(model, prompt("cuda"), 2)
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (3 << 30)) / total)
    try:
        ids = torch.cat([first.sequences, prompt("cuda", 1, 20000)], 1)
        with pytest.raises(torch.OutOfMemoryError, match="The cache holds 8") as failure:
            model.generate(ids, max_new_tokens=2, past_key_values=first.cache)
        fitting = int(re.search(r"About (\d+) would fit", str(failure.value))[1])
        assert fitting > 6000
        model.generate(ids[:, : fitting - 2], max_new_tokens=2, past_key_values=first.cache)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert first.cache.get_seq_length() == fitting - 1
