"""The decoder's cache is a `DynamicCache` that is true at every moment."""

import copy
import io
import pickle

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import vllm_rocm
from tests.decode.cases import MIXED
from tests.generation import (
    RETURN_ALL,
    assert_as_accurate,
    assert_same_cache,
    by_layer,
    forced,
    fused,
    logits_of,
    pair,
    prompt,
)
from tests.models import error
from vllm_rocm._decode.cache import model_cache, paged, window
from vllm_rocm._runtime import library

KINDS = {"Llama": {}, "Gemma3Text": MIXED, "Qwen3Next": {}, "DeepseekV3": {}, "Qwen4ExpText": {}}
each_kind = pytest.mark.parametrize("family", KINDS)


@pytest.fixture(autouse=True)
def _small_growth(monkeypatch):
    monkeypatch.setattr(model_cache, "_MAX_GROWTH", 3)
    monkeypatch.setattr(window, "_SPARE_PLACES", 3)


def pair_of(family, backend):
    return pair(family, backend.device, torch.float16, **KINDS[family])


def stock_cache(stock, ids):
    return stock(ids, use_cache=True).cache


def addresses(cache):
    stores = (layer.store for layer in cache.layers)
    return [each.data_ptr() for store in stores for each in getattr(store, "buffers", None) or store.states]


@each_kind
def test_it_grows_and_a_window_wraps(one_backend, family):
    model, stock = pair_of(family, one_backend)
    output = fused(model, prompt(one_backend.device, 2, 3), 22)
    assert type(output.cache) is transformers.DynamicCache
    assert_same_cache(output.cache, assert_as_accurate(output, stock).cache)


@each_kind
def test_it_is_true_during_a_call(one_backend, family):
    model, stock = pair_of(family, one_backend)
    cache = transformers.DynamicCache(config=model.config)
    copies = []
    streamer = transformers.generation.BaseStreamer()
    streamer.put = lambda _: copies.append(copy.deepcopy(cache))
    streamer.end = lambda: None
    stop = [lambda ids, _: torch.full((1,), bool(cache.get_seq_length() == 10), device=ids.device)]
    output = fused(
        model, prompt(one_backend.device), 50, past_key_values=cache, stopping_criteria=stop, streamer=streamer
    )
    assert output.sequences.shape[1] == 11
    for length, copied in enumerate(copies[1:], 7):
        assert_same_cache(copied, stock_cache(stock, output.sequences[:, :length]))


@each_kind
def test_a_turn_copies_nothing_and_a_plain_cache_is_adopted_once(one_backend, monkeypatch, family):
    monkeypatch.setattr(model_cache, "_MAX_GROWTH", 64)
    monkeypatch.setattr(window, "_SPARE_PLACES", 64)
    model, stock = pair_of(family, one_backend)
    ids = prompt(one_backend.device, 2, 12)
    cache = stock_cache(stock, ids[:, :9])
    layers = list(cache.layers)
    first = fused(model, ids, 3, past_key_values=cache)
    held = addresses(cache)
    second = fused(model, torch.cat([first.sequences, ids], 1), 3, past_key_values=cache)
    assert addresses(cache) == held and cache.layers == layers
    assert_same_cache(cache, assert_as_accurate(second, stock).cache)


@pytest.mark.parametrize("when", ["steps", "a turn", "a call of the same size"])
def test_only_one_layer_is_held_twice_while_it_grows(one_backend, monkeypatch, when):
    model, _ = pair(device=one_backend.device, num_hidden_layers=3)
    made = []
    most_alive = 0
    new_buffer = paged.PagedCache._new_buffer

    def counting(*arguments):
        nonlocal most_alive
        buffer = new_buffer(*arguments)
        made.append(StorageWeakRef(buffer.untyped_storage()))
        most_alive = max(most_alive, sum(not each.expired() for each in made))
        return buffer

    monkeypatch.setattr(paged.PagedCache, "_new_buffer", counting)
    ids = prompt(one_backend.device)
    if when == "steps":
        fused(model, ids, 12)
    elif when == "a turn":
        cache = transformers.DynamicCache(config=model.config)
        for turn in range(1, 5):
            fused(model, ids.repeat(1, turn), 1, cache=cache)
    else:
        for _ in range(4):
            model.generate(ids, max_new_tokens=3)
    assert len(made) >= 18 and most_alive <= 2 * 3 + 2


def test_the_context_is_held_once(one_backend, monkeypatch):
    monkeypatch.undo()
    model, _ = pair(device=one_backend.device, num_hidden_layers=1)
    with library.launches(run=False):
        (layer,) = fused(model, prompt(one_backend.device, 1, 16384), 2, 4).cache.layers
    assert layer.keys.untyped_storage().nbytes() <= 1.06 * layer.keys.nbytes
    assert layer.keys.data_ptr() == layer.store.buffers[0].data_ptr()


@each_kind
@pytest.mark.parametrize("continued_by", ["stock", "our layers", "beams"])
def test_another_model_or_path_continues_it(one_backend, family, continued_by):
    model, stock = pair_of(family, one_backend)
    first = fused(model, prompt(one_backend.device), 6)
    ids = torch.cat([first.sequences, prompt(one_backend.device)], 1)
    if continued_by == "beams":
        first.cache.reorder_cache(torch.tensor([0, 0], device=ids.device))
        ids = ids.repeat(2, 1)
    with vllm_rocm.trace() as calls:
        logits = (stock if continued_by == "stock" else model)(ids[:, 12:-1], cache=first.cache).logits
    assert not [call for call in calls if "cache" in call.reason and call.op == "torch"]
    exact = stock(ids[:, :-1]).logits[:, 12:]
    assert error(logits, exact) <= 0.01 * error(0 * logits, exact)
    mask = torch.ones_like(ids)  # The reply may hold the padding token, which `generate` would mask.
    assert_as_accurate(fused(model, ids, attention_mask=mask, past_key_values=first.cache), stock, attention_mask=mask)


@each_kind
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "torch.save", "layer by layer"])
def test_a_copy_goes_its_own_way(one_backend, family, how):
    model, _ = pair_of(family, one_backend)
    first = fused(model, prompt(one_backend.device), 4)
    if how == "pickle":
        saved = pickle.dumps(first.cache)
        assert b"vllm_rocm" not in saved
        copied = pickle.loads(saved)
    elif how == "torch.save":
        file = io.BytesIO()
        torch.save(first.cache, file)
        copied = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    elif how == "deepcopy" or family.startswith("Qwen"):  # A shallow copy shares a recurrent state, in stock too.
        copied = copy.deepcopy(first.cache)
    else:
        copied = copy.copy(first.cache)
        copied.layers = list(map(copy.copy, first.cache.layers))
    ids = torch.cat([first.sequences, prompt(one_backend.device)], 1)
    assert torch.equal(*(logits_of(model, ids, past_key_values=cache) for cache in (first.cache, copied)))


@each_kind
@pytest.mark.parametrize("count", [0, 1, 4, 9])
def test_tokens_are_taken_back(one_backend, family, count):
    """They reach back through the steps and into the prompt, which has padding."""
    model, stock = pair_of(family, one_backend)
    ids = prompt(one_backend.device, 2, 17)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    cache = fused(model, ids[:, :9], 1, attention_mask=mask[:, :9]).cache
    cache.activate_past_recording()
    sequences = fused(model, ids, 5, attention_mask=mask, past_key_values=cache).sequences
    cache.crop(-count)
    assert cache.get_seq_length() == 21 - count
    ids = torch.cat([sequences[:, : 21 - count], prompt(one_backend.device, 2, 2)], 1)
    mask = torch.nn.functional.pad(mask[:, :2], (0, ids.shape[1] - 2), value=1)
    assert_as_accurate(fused(model, ids, attention_mask=mask, past_key_values=cache), stock, attention_mask=mask)


@pytest.mark.parametrize(("family", "count"), [("Gemma3Text", 4), ("Qwen3Next", 1)])
def test_what_was_not_recorded_cannot_be_taken_back(one_backend, family, count):
    model, stock = pair_of(family, one_backend)
    output = fused(model, prompt(one_backend.device), 12)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        output.cache.crop(-count)
    assert_same_cache(output.cache, forced(stock, output).cache)


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text"])
def test_keys_that_were_read_survive_a_crop_and_the_tokens_after_it(one_backend, family):
    model, stock = pair_of(family, one_backend)
    first = fused(model, prompt(one_backend.device), 9)
    read = [layer.keys for layer in first.cache.layers]
    before = list(map(torch.clone, read))
    first.cache.crop(-2)
    ids = torch.cat([first.sequences[:, :-3], prompt(one_backend.device, 1, 1)], 1)
    assert_as_accurate(fused(model, ids, 2, past_key_values=first.cache), stock)
    assert all(map(torch.equal, read, before))


def _in_place(cache):
    for layer in cache.layers:
        layer.values.mul_(-2)


def _assigned(cache):
    for layer in cache.layers:
        layer.values = -2 * layer.values


@pytest.mark.parametrize("kv_cache", ["auto", "int8"])
@pytest.mark.parametrize("edit", [_in_place, _assigned])
@pytest.mark.parametrize("caller", ["between calls", "logits_processor", "streamer"])
def test_an_edit_counts(one_backend, kv_cache, edit, caller):
    model, stock = pair_of("Gemma3Text", one_backend)
    vllm_rocm.accelerate(model, kv_cache=kv_cache)
    ids = prompt(one_backend.device)
    results = []
    for each in (model, stock):
        cache = transformers.DynamicCache(config=each.config)
        options = RETURN_ALL | {"past_key_values": cache, "sequence_bias": [[[5], 1e4]], "max_new_tokens": 3}
        sequences = each.generate(ids, **options).sequences

        def act(*arguments, cache=cache):
            if cache.get_seq_length() == 10:
                edit(cache)
            return arguments[-1]

        if caller == "between calls":
            edit(cache)
        elif caller == "streamer":
            options["streamer"] = transformers.generation.BaseStreamer()
            options["streamer"].put, options["streamer"].end = act, lambda: None
        else:
            options["logits_processor"] = [act]
        with vllm_rocm.trace() as calls:
            results.append(torch.stack(each.generate(sequences, **options).logits))
        assert not by_layer(calls)
    assert error(*results) <= 0.03 * error(0 * results[0], results[1])


@each_kind
def test_inference_mode_and_no_grad_take_turns(one_backend, family):
    model, stock = pair_of(family, one_backend)
    ids = prompt(one_backend.device)
    cache = transformers.DynamicCache(config=model.config)
    for mode in (torch.inference_mode, torch.no_grad) * 2:
        with mode():
            output = fused(model, ids, 3, past_key_values=cache)
        ids = torch.cat([output.sequences, ids[:, :2]], 1)
    assert_as_accurate(output, stock)


def test_a_cache_of_another_batch_is_left_to_transformers(one_backend):
    model, _ = pair(device=one_backend.device)
    cache = fused(model, prompt(one_backend.device), 1).cache
    with vllm_rocm.trace() as calls, pytest.raises(RuntimeError, match="Sizes of tensors"):
        model.generate(prompt(one_backend.device, 2, 9), max_new_tokens=1, past_key_values=cache)
    assert by_layer(calls) == ["the cache's tensors are not of this model and this batch"]


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text", "Qwen3Next"])
def test_int8_halves_the_cache_and_is_close(one_backend, family):
    model, stock = pair_of(family, one_backend)
    vllm_rocm.accelerate(model, kv_cache="int8")
    ids = prompt(one_backend.device, 2, 40)
    cache = stock_cache(stock, ids[:, :5])
    with library.launches() as launches:
        output = fused(pickle.loads(pickle.dumps(model)), ids, 9, past_key_values=cache)
    attending = {launch.kernel for launch in launches if launch.kernel.startswith(("prefill_at", "decode_at"))}
    assert attending and all("int8" in kernel for kernel in attending)
    assert cache.layers[-1].store.place_bytes == 2 * 2 * 2 * (64 + 8)
    exact = forced(stock, output)
    ours, theirs = torch.stack(output.logits), torch.stack(exact.logits)
    assert error(ours, theirs) <= 0.03 * error(0 * ours, theirs)
    assert_same_cache(cache, exact.cache)

    fused(vllm_rocm.accelerate(model, kv_cache="auto"), output.sequences, 2, past_key_values=cache)
    assert not cache.layers[-1].store.is_int8


@pytest.mark.parametrize(("family", "reason"), [("DeepseekV3", "latents"), ("Gemma", "does not know this model")])
def test_int8_says_where_it_does_not_apply(family, reason):
    with pytest.warns(UserWarning, match=reason):
        vllm_rocm.accelerate(pair(family)[1], kv_cache="int8")


def test_int8_warns_on_the_ordinary_path_and_no_other_format_is_taken(one_backend):
    model, _ = pair(device=one_backend.device)
    with pytest.raises(ValueError, match="kv_cache is 'fp4'"):
        vllm_rocm.accelerate(model, kv_cache="fp4")
    with pytest.warns(UserWarning, match="16 bits.*beam_search"):
        vllm_rocm.accelerate(model, kv_cache="int8").generate(prompt(one_backend.device), max_new_tokens=2, num_beams=2)
