"""What leaves the fused decoder's cache, as a copy, a file or a stock layer, holds its tokens and nothing else."""

import copy
import io
import pickle

import pytest
import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import vllm_rocm
from tests.decode.cases import MIXED
from tests.generation import assert_same_cache, forced, fused, pair, prompt
from vllm_rocm._transformers.generate.fused_steps import FusedSteps


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def test_a_read_between_the_steps_does_not_go_stale(one_backend, monkeypatch):
    """Another thread may read at any time, in a call that has no reason to watch the cache."""
    model, stock = pair("Gemma3Text", one_backend.device, **MIXED)
    cache = transformers.DynamicCache(config=model.config)
    take = FusedSteps.take
    monkeypatch.setattr(FusedSteps, "take", lambda *args: [layer.keys for layer in cache.layers] and take(*args))
    output = fused(model, prompt(one_backend.device), 4, cache=cache)
    assert_same_cache(cache, forced(stock, output).cache)


def test_a_write_counts_after_the_cache_was_copied(one_backend):
    model, _ = pair("Gemma3Text", one_backend.device, **MIXED)
    cache = fused(model, prompt(one_backend.device), 2).cache
    keys = cache.layers[0].keys
    copied = copy.deepcopy(cache)
    keys.zero_()
    assert not cache.layers[0].keys.any() and copied.layers[0].keys.any()


@pytest.mark.parametrize("kv_cache", ["auto", "int8"])
def test_a_saved_cache_is_as_small_and_as_plain_as_stocks(one_backend, kv_cache):
    model, stock = pair("Gemma3Text", one_backend.device, **MIXED)
    output = fused(vllm_rocm.accelerate(model, kv_cache=kv_cache), prompt(one_backend.device), 3)
    file = saved(output.cache)
    assert not any(layer._lent for layer in output.cache.layers)
    assert len(file) <= 1.1 * len(saved(forced(stock, output).cache))
    with torch.serialization.safe_globals([transformers.DynamicCache, DynamicLayer, DynamicSlidingWindowLayer]):
        loaded = torch.load(io.BytesIO(file))
    assert all(torch.equal(a.keys, b.keys) for a, b in zip(loaded.layers, output.cache.layers, strict=True))


def test_the_memory_behind_a_view_holds_nothing_from_before(one_backend, monkeypatch):
    model, _ = pair(device=one_backend.device)
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: new_empty(*args, **kwargs).fill_(77))
    for layer in fused(model, prompt(one_backend.device), 3).cache.layers:
        assert not layer.keys.new_empty(0).set_(layer.keys.untyped_storage()).eq(77).any()


@pytest.mark.parametrize("how", ["pickled", "continued by stock"])
def test_recorded_steps_can_be_taken_back_from_a_stock_layer(one_backend, how):
    model, stock = pair("Qwen3_5Text", one_backend.device, torch.float16)
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording()
    ids = fused(model, prompt(one_backend.device, 2), 5, cache=cache, sequence_bias=[[[0], -1e4]]).sequences
    if how == "pickled":
        cache = pickle.loads(pickle.dumps(cache))
    else:
        stock(ids[:, -1:], cache=cache)
    cache.crop(8 - int(cache.get_seq_length()))
    assert_same_cache(cache, stock(ids[:, :8]).cache)


def test_reordered_states_refuse_a_crop_and_stay_whole(one_backend):
    model, _ = pair("Qwen3_5Text", one_backend.device)
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording()
    fused(model, prompt(one_backend.device, 2), 3, cache=cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(RuntimeError, match="states were replaced"):
        cache.crop(-1)
    assert [layer.get_seq_length() for layer in cache.layers] == [9, 9]
