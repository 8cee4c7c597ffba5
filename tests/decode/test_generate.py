"""`generate` keeps its meaning on the fused decoder."""

import copy

import pytest
import tokenizers
import torch
import transformers

import vllm_rocm
from tests.decode.cases import MIXED
from tests.generation import (
    RETURN_ALL,
    assert_as_accurate,
    assert_same_cache,
    by_layer,
    forced,
    fused,
    fused_passes,
    pair,
    prompt,
)
from vllm_rocm._decode.sampling import best_of, keep_top


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def with_logits_of(output, stock):
    """Makes the stock model give the logits of `output`, so that the two loops can be compared exactly."""
    logits = iter(output.logits)

    def replace(_, __, own):
        if own.cache.get_seq_length() >= output.sequences.shape[1] - len(output.logits):
            own.logits = next(logits, own.logits[:, -1])[:, None]

    stock.register_forward_hook(replace)
    return stock


OPTIONS = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 0},
    "top_k_and_top_p": {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "top_p_between_others": {"do_sample": True, "top_k": 0, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3},
    "several_returned": {"do_sample": True, "num_return_sequences": 2},
    "end_tokens": {"do_sample": True, "eos_token_id": list(range(2, 40)), "min_new_tokens": 2},
    "no_repeats": {"no_repeat_ngram_size": 1, "bad_words_ids": [[4], [9, 10]]},
    "huge_scores": {"do_sample": True, "sequence_bias": [[[10], 1e9], [[20], 1e9], [[30], 1e9]]},
    "chunked_prefill": {"prefill_chunk_size": 3},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_loop_is_stocks_token_for_token(one_backend, options):
    model, stock = pair(device=one_backend.device)
    ids = prompt(one_backend.device, 3)
    streamers = Streamer(), Streamer()
    torch.manual_seed(1)
    ours = fused(model, ids, 12, 3 if "prefill_chunk_size" in options else 1, streamer=streamers[0], **options)
    next_random = torch.rand(1, device=ids.device)
    torch.manual_seed(1)
    stock = with_logits_of(ours, stock)
    theirs = stock.generate(ids, max_new_tokens=12, streamer=streamers[1], **RETURN_ALL, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert torch.equal(torch.stack(ours.scores), torch.stack(theirs.scores))
    assert streamers[0].seen == streamers[1].seen
    assert torch.equal(next_random, torch.rand(1, device=ids.device))
    assert ours.keys() == theirs.keys()
    assert_same_cache(ours.cache, theirs.cache)


@pytest.mark.parametrize("given_in", ["call", "model", "config"])
def test_stop_strings(one_backend, monkeypatch, given_in):
    # transformers finds a token's text by decoding it after "abcdef".
    words = {"abcdef": 0} | {f"<{token}>": token for token in range(1, 96)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<1>"))
    )
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    unstopped = fused(model, ids, 8, no_repeat_ngram_size=1).sequences
    stop = {"stop_strings": [f"<{unstopped[0, -4]}>"]}
    options = {"max_new_tokens": 8, "no_repeat_ngram_size": 1}
    if given_in == "model":
        model.generation_config.update(**stop)
    elif given_in == "config":
        options = {"generation_config": transformers.GenerationConfig(**options, **stop)}
    else:
        options |= stop
    warned = []
    monkeypatch.setattr(transformers.generation.utils.logger, "warning_once", warned.append)
    with vllm_rocm.trace() as calls:
        stopped = model.generate(ids, tokenizer=tokenizer, **options)
    assert torch.equal(stopped, unstopped[:, :-3]) and fused_passes(calls) == 5
    assert not [message for message in warned if "stop_strings" in message]


def test_arguments_by_position(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    config = transformers.GenerationConfig(max_new_tokens=8)
    processors = [transformers.SequenceBiasLogitsProcessor([[[7], 1e9]])]
    criteria = [lambda tokens, _: torch.full((1,), tokens.shape[1] == ids.shape[1] + 3, device=ids.device)]
    streamer = Streamer()
    with vllm_rocm.trace() as calls:
        output = model.generate(ids, config, processors, criteria, None, None, None, streamer)
    assert output.tolist() == [[*ids[0].tolist(), 7, 7, 7]]
    assert streamer.seen == [ids.tolist(), [7], [7], [7], "end"]
    assert fused_passes(calls) == 3 and not by_layer(calls)
    with pytest.raises(TypeError, match="too many positional"):
        model.generate(ids, *[None] * 11)


class OwnGenerate(transformers.LlamaForCausalLM):
    def generate(self, ids, mask, options):
        streamer = None if "num_beams" in options else Streamer()
        # One token is forced, so that rounding can't part our run from stock's.
        options = {"max_new_tokens": 3, "sequence_bias": [[[7], 1e4]]} | options
        output = super().generate(ids, attention_mask=mask, streamer=streamer, **options)
        return output.tolist(), streamer and streamer.seen


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3, "use_cache": False}, {"prompt_lookup_num_tokens": 2}],
    ids=["greedy", "beams", "lookup"],
)
def test_a_class_with_a_generate_of_its_own(one_backend, options):
    _, stock = pair(device=one_backend.device)
    stock.__class__ = OwnGenerate
    model = vllm_rocm.accelerate(copy.deepcopy(stock))
    ids = prompt(one_backend.device)
    with vllm_rocm.trace() as calls:
        result = model.generate(ids, torch.ones_like(ids), options)
    has_beams = "num_beams" in options
    assert result == stock.generate(ids, torch.ones_like(ids), options if has_beams else {})  # Drafts change nothing.
    assert bool(fused_passes(calls)) != has_beams and bool(by_layer(calls)) == has_beams


def test_a_call_that_passes_our_generate_by_says_so(one_backend):
    _, model = pair(device=one_backend.device)
    taken_before = model.generate
    vllm_rocm.accelerate(model)
    with vllm_rocm.trace() as calls:
        taken_before(prompt(one_backend.device), max_new_tokens=2)
    (reason,) = by_layer(calls)
    assert "before accelerate" in reason


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("top_k", "top_p"), [(None, 0.9), (50, 0.5), (50, 0.0), (9000, 0.99)])
def test_top_p_keeps_what_transformers_keeps(one_backend, rows, top_k, top_p):
    scores = 3 * one_backend.randn(rows, 5003, dtype=torch.float32)
    expected = scores if top_k is None else transformers.TopKLogitsWarper(top_k)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=2)(None, expected)
    assert torch.equal(keep_top(scores, top_k, top_p, 2), expected)


@pytest.mark.parametrize("width", [5003, 128256, 262208])
def test_the_first_of_equal_maxima_wins(one_backend, width):
    scores = one_backend.ints(3, width, dtype=torch.float32, bound=500)
    assert torch.equal(best_of(scores)[0], scores.argmax(-1))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_scores_that_cannot_be_sampled_are_an_error(one_backend, value):
    model, _ = pair(device=one_backend.device)
    spoil = [lambda ids, scores: scores if ids.shape[1] < 9 else torch.full_like(scores, value)]
    with pytest.raises(RuntimeError, match="can't sample"):
        fused(model, prompt(one_backend.device), do_sample=True, top_p=0.9, logits_processor=spoil)


def test_a_criterion_that_changes_the_last_token(one_backend):
    def overwrite(ids, _):
        ids[:, -1] = 42
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    model, stock = pair(device=one_backend.device, original_max_position_embeddings=None)
    assert_as_accurate(fused(model, prompt(one_backend.device), stopping_criteria=[overwrite]), stock)


def test_a_step_past_the_stop_leaves_no_mark(one_backend):
    model, stock = pair("Gemma3Text", one_backend.device, **MIXED)
    lengths = []

    def process(ids, scores):
        lengths.append(ids.shape[1])
        return scores

    def stop(ids, scores):
        assert len(scores) == ids.shape[1] - 7
        return torch.full((len(ids),), ids[0].numel() == 12, device=ids.device)

    output = fused(model, prompt(one_backend.device), 50, logits_processor=[process], stopping_criteria=[stop])
    assert lengths == [7, 8, 9, 10, 11]
    assert_same_cache(output.cache, assert_as_accurate(output, stock).cache)


@pytest.mark.parametrize("given", ["returned", "own", "own, without windows"])
def test_a_cache_continues_and_no_other_call_overwrites_it(one_backend, given):
    model, stock = pair("Gemma3Text", one_backend.device, **MIXED)
    ids = prompt(one_backend.device, 2)
    if given == "returned":
        first = fused(model, ids)
        sequences, cache = first.sequences, first.cache
    else:
        cache = transformers.DynamicCache(config=model.config if given == "own" else None)
        sequences = model.generate(ids, max_new_tokens=5, past_key_values=cache)
    before = copy.deepcopy(cache)
    fused(model, prompt(one_backend.device, 2), 9)
    assert all(torch.equal(a.keys, b.keys) for a, b in zip(cache.layers, before.layers, strict=True))

    longer = torch.cat([sequences, prompt(one_backend.device, 2, 3)], 1)
    mask = torch.ones_like(longer)
    second = fused(model, longer, past_key_values=cache, attention_mask=mask)
    assert second.cache is cache
    assert cache.get_seq_length() == longer.shape[1] + 4
    assert_as_accurate(second, stock, attention_mask=mask)


def test_padding_within_a_sequence(one_backend):
    ids = prompt(one_backend.device, 2)
    mask = torch.ones_like(ids)
    mask[0, 2:5] = 0
    model, stock = pair(device=one_backend.device)
    assert_as_accurate(fused(model, ids, 5, 2, attention_mask=mask), stock, attention_mask=mask)

    model, stock = pair("Mistral", one_backend.device, sliding_window=9)
    with vllm_rocm.trace() as calls:
        output = model.generate(ids, attention_mask=mask, max_new_tokens=7, **RETURN_ALL)
    assert_as_accurate(output, stock, attention_mask=mask)
    assert (fused_passes(calls), by_layer(calls)) == (4, ["a sliding window spans padding within a sequence"])


def test_positions_and_embeddings_that_the_caller_gives(one_backend):
    model, stock = pair(device=one_backend.device)
    ids = prompt(one_backend.device, 2)
    positions = {"position_ids": 3 * torch.arange(7, device=ids.device).repeat(2, 1)}
    assert_as_accurate(fused(model, ids, **positions), stock, **positions)
    from_embeddings = fused(model, None, inputs_embeds=model.model.embed_tokens(ids))
    assert torch.equal(torch.stack(from_embeddings.logits), torch.stack(fused(model, ids).logits))


def test_32_sequences(one_backend):
    model, stock = pair(device=one_backend.device, num_hidden_layers=1)
    assert_as_accurate(fused(model, prompt(one_backend.device, 32, 2), 3), stock)


def test_trace_lists_the_calls_of_each_pass(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    layer = ["fused_linear", "rope_attention", *["fused_linear"] * 3]
    for _ in range(3):
        with vllm_rocm.trace() as calls:
            model.generate(ids, max_new_tokens=4)
        ops = [call.op for call in calls]
        assert ops == [*layer, *layer, "rms_norm", "fused_linear"] * 4


def test_a_call_of_one_token(one_backend):
    model, stock = pair(device=one_backend.device)
    output = fused(model, prompt(one_backend.device), 1)
    assert_same_cache(output.cache, forced(stock, output).cache)
