"""What Flash-Next has beyond the tests of every family: a choice of blocks, n-grams, and a table on the host."""

import copy

import pytest
import torch

import vllm_rocm
from tests.decode.cases import dequantized
from tests.decode.drafts.support import COUNTING, assert_same_output, generate, script
from tests.generation import RETURN_ALL, assert_as_accurate, assert_same_cache, by_layer, forced, fused, pair, prompt
from tests.models import END_TOKEN, error, tiny
from vllm_rocm._decode.cache import tables
from vllm_rocm._decode.ngram_feed import NGramFeed
from vllm_rocm._decode.replay.launch_list import LaunchList

F16 = torch.float16
FAMILY = "Qwen4ExpText"
# With many heads, no block's score is zero. transformers breaks such ties in no set order.
SPARSE = {"indexer_budget": 8, "indexer_n_heads": 16}


@pytest.fixture
def _narrow_tables(monkeypatch):
    """A table that is no wider than the budget gets dense attention."""
    monkeypatch.setattr(tables, "_LEAST_KEYS", 8)


def row_errors(output, stock, **options):
    """Of each step and sequence, against fp32. Rounding may flip a near tie between blocks in a few."""
    exact = torch.stack(forced(copy.deepcopy(stock).float(), output, **options).logits)
    return (torch.stack(output.logits) - exact).norm(dim=2) / exact.norm(dim=2)


def assert_mostly_exact(errors):
    assert errors.quantile(0.85) < 0.01


@pytest.mark.usefixtures("_narrow_tables")
@pytest.mark.parametrize("kv_cache", ["auto", "int8"])
def test_it_is_stock_on_both_sides_of_the_budget_with_padding(one_backend, kv_cache):
    model, stock = pair(FAMILY, one_backend.device, F16, **SPARSE)
    vllm_rocm.accelerate(model, kv_cache=kv_cache)
    ids = prompt(one_backend.device, 2, 5)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    output = fused(model, ids, 36, attention_mask=mask)
    errors = row_errors(output, stock, attention_mask=mask)
    assert errors.quantile(0.85) < (0.01 if kv_cache == "auto" else 0.03)
    stock.model.layers[1].self_attn.indexer.token_budget = 64
    assert row_errors(output, stock, attention_mask=mask)[20:].median() > 0.1


@pytest.mark.parametrize("chunk", [None, 37])
def test_a_prompt_beyond_the_budget_and_a_turn_after_it(one_backend, chunk):
    """A later layer carries every position's attention into the last."""
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    model, stock = pair(FAMILY, one_backend.device, F16, **SPARSE, **layers)
    ids = prompt(one_backend.device, 2, 70)
    first = fused(model, ids, 6, 2 if chunk else 1, prefill_chunk_size=chunk)
    ids = torch.cat([first.sequences, prompt(one_backend.device, 2, 9)], 1)
    mask = torch.ones_like(ids)
    mask[0, 76:79] = 0
    second = fused(model, ids, 6, 2, attention_mask=mask, past_key_values=first.cache)
    assert torch.cat([row_errors(first, stock), row_errors(second, stock, attention_mask=mask)]).median() < 0.01


def test_a_padded_cache_goes_to_stock_and_back_within_a_block(one_backend):
    model, stock = pair(FAMILY, one_backend.device, F16, **SPARSE)
    ids = prompt(one_backend.device, 3, 21)
    mask = (torch.arange(21) >= torch.tensor([[0], [1], [6]])).to(ids)
    options = {}
    errors = []
    for each in (stock, model, stock, model, model):
        output = each.generate(ids, max_new_tokens=3, attention_mask=mask, **RETURN_ALL, **options)
        errors.append(row_errors(output, stock, attention_mask=mask))
        ids = output.sequences
        mask = torch.nn.functional.pad(mask, (0, 3), value=1)
        options = {"past_key_values": output.cache}
    assert output.cache.layers[1].store.length == 35
    assert_mostly_exact(torch.cat(errors))


def test_drafts_beyond_the_budget_leave_no_mark(one_backend, monkeypatch):
    model, _ = pair(FAMILY, one_backend.device, F16, **SPARSE)
    ids = prompt(one_backend.device, 2, 18)
    plain = generate(model, ids, 20, **COUNTING).output
    run = generate(model, ids, 20, **COUNTING, **script(monkeypatch, plain.sequences, [3, 0, 7, 1, 3]))
    assert run.accepted == [3, 0, 7, 1, 3]
    ours, theirs = (torch.stack(each.logits) for each in (run.output, plain))
    assert_mostly_exact((ours - theirs).norm(dim=2) / theirs.norm(dim=2))


@pytest.mark.parametrize(
    "changes",
    [
        {"ngram_size": 2, "ple_conv_kernel_size": 2, "eos_token_id": [END_TOKEN, 9]},
        {"ngram_size": 5, "ple_embed_dim": 64, "hc_count": 3, "seed": 7},
        {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"], "ple_layer_ids": [1, 2]},
        {"ple_layer_ids": None, "tie_word_embeddings": True},
    ],
    ids=["bigrams", "longer", "two layers", "none"],
)
def test_ngrams_stop_at_an_end_token_in_prompts_steps_and_drafts(one_backend, monkeypatch, changes):
    model, stock = pair(FAMILY, one_backend.device, F16, **changes)
    ids = torch.tensor([[9, 8, END_TOKEN, 7, 6, 93], [5, END_TOKEN, END_TOKEN, 5, END_TOKEN, 95]]).to(
        one_backend.device
    )
    plain = generate(model, ids, 9, **COUNTING, prefill_chunk_size=3).output
    assert END_TOKEN in plain.sequences[0, 6:-2]
    assert_same_cache(plain.cache, assert_as_accurate(plain, stock).cache)
    run = generate(model, ids, 9, **COUNTING, **script(monkeypatch, plain.sequences, [2, 0, 3], 3))
    assert_same_output(run.output, plain)
    assert_same_cache(run.output.cache, plain.cache)


def test_a_stock_model_takes_back_our_steps(one_backend):
    model, stock = pair(FAMILY, one_backend.device, F16)
    first = fused(model, prompt(one_backend.device), 1)
    layer = first.cache.layers[0]
    layer.activate_past_recording()
    sequences = fused(model, first.sequences, 4, past_key_values=first.cache).sequences
    layer.to_stock()
    first.cache.crop(-2)
    assert_same_cache(first.cache, stock(sequences[:, :9]).cache)


def test_an_indexer_takes_back_only_our_tokens(one_backend):
    model, stock = pair(FAMILY, one_backend.device, F16)
    ids = prompt(one_backend.device, 1, 9)
    cache = fused(model, ids, 2, past_key_values=stock(ids[:, :7]).cache).cache
    with pytest.raises(RuntimeError, match="an indexer takes back only"):
        cache.layers[1].crop(-4)


def test_int4_needs_nothing_of_torchs_and_new_multipliers_count(one_backend):
    stock = tiny(FAMILY, F16, one_backend.device)
    model = vllm_rocm.accelerate(copy.deepcopy(stock), int4=32)
    ids = prompt(one_backend.device)
    before = fused(model, ids, 4, **COUNTING)
    for each in (model, stock):
        each.model.layers[0].ple.ple_embedding.layer_multipliers.add_(2)
    with vllm_rocm.trace() as calls:
        after = fused(model, ids, 4, **COUNTING)
    assert "torch" not in {call.op for call in calls}
    assert error(torch.stack(after.logits), torch.stack(before.logits)) > 0.01
    assert_as_accurate(after, dequantized(model, stock))


def test_the_layers_before_the_ngrams_start_before_the_host_waits(one_backend, monkeypatch):
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    model, stock = pair(FAMILY, one_backend.device, F16, ple_layer_ids=[2], **layers)
    ids = prompt(one_backend.device)
    first = fused(model, ids, 8)
    assert_as_accurate(first, stock)
    order = []
    for owner, name in ((LaunchList, "start"), (NGramFeed, "send")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, method=method: order.append(method.__name__) or method(self))
    assert torch.equal(torch.stack(fused(model, ids, 8).logits), torch.stack(first.logits))
    assert order[-6:] == ["start", "send", "start"] * 2


def test_embeddings_take_the_models_own_prompt_and_fused_steps(one_backend):
    model, _ = pair(FAMILY, one_backend.device, F16)
    ids = prompt(one_backend.device)
    with vllm_rocm.trace() as calls:
        output = model.generate(inputs_embeds=model.model.embed_tokens(ids), max_new_tokens=3, **RETURN_ALL)
    assert by_layer(calls) == ["the model's layers look up the prompt's tokens, and it was given as embeddings"]
    assert len(output.logits) == 3 and "hyper_connection" in {call.op for call in calls}


@pytest.mark.parametrize("name", ["ple.norm_key", "attn_hyper_connection.hc_norm", "ple", "mlp_hyper_connection"])
def test_a_part_of_another_class_is_not_fused(one_backend, name):
    model, _ = pair(FAMILY, one_backend.device, F16)
    module = model.model.layers[0].get_submodule(name)
    kind = type(module)
    module.__class__ = type("Own", (kind,), {"forward": lambda *args, **kwargs: kind.forward(*args, **kwargs)})
    with vllm_rocm.trace() as calls:
        model.generate(prompt(one_backend.device), max_new_tokens=2)
    assert "Own" in by_layer(calls)[0]
