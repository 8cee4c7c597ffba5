"""Drafts change nothing but the number of passes."""

import copy
import itertools

import pytest
import tokenizers
import torch
import transformers

import vllm_rocm
from tests.decode.cases import CASES
from tests.decode.drafts.support import COUNTING, assert_same_output, generate, script
from tests.generation import TorchLaunches, assert_as_accurate, assert_same_cache, pair, prompt
from vllm_rocm._decode import step
from vllm_rocm._transformers.generate.token_choice import Reader

F16 = torch.float16
KINDS = {
    "paged": ("Llama", {}),
    "window": ("Mistral", {"sliding_window": 4}),
    "latent": CASES["deepseek_v3"],
    "recurrent": CASES["qwen3_5_text"],
    "interleaved recurrent": CASES["qwen3_next"],
    "n-grams and an indexer": CASES["qwen4_exp_text"],
}
EACH_COUNT = [3, 0, 7, 1, 6, 2, 5, 4]


class Streamer(transformers.generation.BaseStreamer):
    def __init__(self, then=lambda _: None):
        self.seen = []
        self.then = then

    def put(self, value):
        self.seen.append(value.tolist())
        self.then(len(self.seen) - 1)

    def end(self):
        self.seen.append("end")


def model_of(kind, device):
    family, changes = KINDS[kind]
    return pair(family, device, F16, **changes)


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_rejected_draft_leaves_no_mark(one_backend, monkeypatch, kind, sequences):
    model, stock = model_of(kind, one_backend.device)
    ids = prompt(one_backend.device, sequences)
    mask = (torch.arange(7) >= 2 * torch.arange(sequences)[:, None]).to(ids)
    plain = generate(model, ids, 37, **COUNTING, attention_mask=mask).output
    run = generate(model, ids, 37, **COUNTING, attention_mask=mask, **script(monkeypatch, plain.sequences, EACH_COUNT))
    assert run.accepted == EACH_COUNT
    assert_same_output(run.output, plain)
    exact = assert_as_accurate(run.output, stock, attention_mask=mask)
    if sequences == 1:
        assert_same_cache(run.output.cache, exact.cache)


@pytest.mark.parametrize("case", CASES)
def test_every_family_checks_drafts(one_backend, monkeypatch, case):
    family, changes = CASES[case]
    model, stock = pair(family, one_backend.device, F16, **changes)
    ids = prompt(one_backend.device)
    plain = generate(model, ids, 7, **COUNTING).output
    run = generate(model, ids, 7, **COUNTING, **script(monkeypatch, plain.sequences, [1, 3], 3))
    assert run.accepted == [1, 3]
    assert_same_cache(run.output.cache, assert_as_accurate(run.output, stock).cache)


@pytest.mark.parametrize("kind", ["recurrent", "latent"])
def test_quantized_weights_on_every_arch(backend, monkeypatch, kind):
    model = vllm_rocm.accelerate(model_of(kind, backend.device)[0], int4=32)
    ids = prompt(backend.device, length=3)
    plain = generate(model, ids, 4, **COUNTING).output
    run = generate(model, ids, 4, **COUNTING, **script(monkeypatch, plain.sequences, [2]))
    assert run.accepted == [2]
    assert_same_output(run.output, plain)


@pytest.mark.parametrize("kv_cache", ["auto", "int8"])
@pytest.mark.parametrize("kind", ["window", "recurrent"])
def test_drafts_cross_a_wider_table_a_larger_cache_and_a_wrap(one_backend, monkeypatch, kind, kv_cache):
    monkeypatch.setattr("vllm_rocm._decode.cache.model_cache._MAX_GROWTH", 1)
    model = vllm_rocm.accelerate(model_of(kind, one_backend.device)[0], kv_cache=kv_cache)
    ids = prompt(one_backend.device, 1, 243)
    plain = generate(model, ids, 37, **COUNTING).output
    run = generate(model, ids, 37, **COUNTING, **script(monkeypatch, plain.sequences, EACH_COUNT))
    assert run.accepted == EACH_COUNT
    assert_same_output(run.output, plain)


def test_a_replayed_pass_runs_no_block_waits_once_and_writes_each_state_once(one_backend, monkeypatch):
    model, _ = model_of("recurrent", one_backend.device)
    ids = prompt(one_backend.device)
    text = generate(model, ids, 37, **COUNTING).output.sequences
    with TorchLaunches() as torchs:
        expected = generate(model, ids, 37, **COUNTING, **script(monkeypatch, text, EACH_COUNT)).output
    assert torchs.ops
    generate(model, ids, 10, **COUNTING, **script(monkeypatch, text, [7]))
    monkeypatch.setattr(step, "forward", None)
    waits = []
    finish = Reader.finish
    monkeypatch.setattr(Reader, "finish", lambda self: waits.append(1) or finish(self))
    run = generate(model, ids, 37, **COUNTING, **script(monkeypatch, text, EACH_COUNT))
    assert torch.equal(torch.stack(run.output.logits), torch.stack(expected.logits))
    assert len(waits) == 1 + len(EACH_COUNT)
    assert len(run.reasons("delta_rule_step")) == 2 * len(EACH_COUNT)  # The trial, and the launch that writes.


@pytest.mark.parametrize("kind", ["window", "recurrent"])
@pytest.mark.parametrize("stop", ["end token", "stop string", "length"])
def test_the_stop_falls_inside_accepted_drafts(one_backend, monkeypatch, kind, stop):
    model, stock = model_of(kind, one_backend.device)
    ids = prompt(one_backend.device)
    distinct = {"no_repeat_ngram_size": 1}
    text = generate(model, ids, 9, **distinct).output.sequences
    last = int(text[0, 9])
    stops = {
        "end token": {"eos_token_id": last},
        "stop string": {"stop_strings": f"<{last}>", "tokenizer": numbers_tokenizer()},
    }
    options = script(monkeypatch, text, [4], 4) | stops.get(stop, {}) | distinct
    streamer = Streamer()
    run = generate(model, ids, 3 if stop == "length" else 9, streamer=streamer, **options)
    assert run.accepted == [1] and torch.equal(run.output.sequences, text[:, :10])
    assert streamer.seen == [ids.tolist(), *text[:, 7:10].T.tolist(), "end"]
    assert len(run.output.scores) == 3
    assert_same_cache(run.output.cache, assert_as_accurate(run.output, stock).cache)


def numbers_tokenizer():
    words = {f"<{number}>": number for number in range(96)} | {"abcdef": 96}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<0>"))
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def test_a_sequence_that_ends_is_padded_while_the_other_goes_on(one_backend, monkeypatch):
    model, _ = model_of("recurrent", one_backend.device)
    ids = torch.tensor([[5, 9, 20], [7, 3, 60]], device=one_backend.device)
    end = 24
    plain = generate(model, ids, 14, **COUNTING, eos_token_id=end).output
    assert plain.sequences[0, -1] == 0 != plain.sequences[1, -1]
    unpadded = generate(model, ids, 14, **COUNTING).output.sequences
    run = generate(model, ids, 14, **COUNTING, eos_token_id=end, **script(monkeypatch, unpadded, [7]))
    assert len(run.accepted) <= 3
    assert_same_output(run.output, plain)
    assert_same_cache(run.output.cache, plain.cache)


def rng_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


def test_drafts_do_not_bend_the_distribution(one_backend):
    """The assistant is an unrelated model."""
    sizes = {"vocab_size": 8, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 32}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    model, assistant = (pair("Llama", one_backend.device, F16, **sizes)[0] for _ in range(2))
    ids = torch.tensor([[2, 3]], device=one_backend.device)
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "temperature": 0.8}
    drafts = {"assistant_model": assistant, "num_assistant_tokens": 2, "num_assistant_tokens_schedule": "constant"}
    accepted = set()
    for seed in range(200):
        torch.manual_seed(seed)
        plain = model.generate(ids, max_new_tokens=4, **options)
        state = rng_state(one_backend.device)
        torch.manual_seed(seed)
        run = generate(model, ids, 4, **options, **drafts)
        assert torch.equal(run.output.sequences, plain) and torch.equal(rng_state(one_backend.device), state)
        accepted |= set(run.accepted)
    assert accepted == {0, 1, 2}


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.8, "min_p": 0.01, "temperature": 1.5},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "suppress_tokens": [4, 5], "bad_words_ids": [[6, 7]]},
        {"do_sample": True, "min_new_tokens": 9, "eos_token_id": list(range(48)), "renormalize_logits": True},
    ],
    ids=["warpers", "history", "length"],
)
def test_transformers_processors_see_each_position_as_without_drafts(one_backend, monkeypatch, options):
    model, _ = model_of("paged", one_backend.device)
    ids = prompt(one_backend.device, 2)
    torch.manual_seed(1)
    plain = generate(model, ids, 14, **options).output
    state = rng_state(one_backend.device)
    torch.manual_seed(1)
    run = generate(model, ids, 14, **options, **script(monkeypatch, plain.sequences, [4, 0, 7]))
    assert run.accepted[:2] == [4, 0] and torch.equal(rng_state(one_backend.device), state)
    assert_same_output(run.output, plain)


class Recorder(transformers.StoppingCriteria):
    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores):
        self.seen.append(ids.tolist())
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)


@pytest.mark.parametrize("role", ["logits_processor", "stopping_criteria", "guidance_scale", "eta_cutoff", "streamer"])
def test_code_that_could_see_a_rejected_token_turns_drafts_off(one_backend, monkeypatch, role):
    model, _ = model_of("paged", one_backend.device)
    ids = prompt(one_backend.device)
    options, reason = {
        "logits_processor": ({role: [lambda _, scores: scores]}, "logits processor <lambda>"),
        "stopping_criteria": ({role: [Recorder()]}, "stopping criterion Recorder"),
        "guidance_scale": ({role: 2.0}, "ClassifierFreeGuidance"),
        "eta_cutoff": ({role: 0.01, "do_sample": True}, "EtaLogitsWarper"),
        "streamer": ({role: Streamer(), "cache": transformers.DynamicCache()}, "a streamer of its own and a cache"),
    }[role]
    run = generate(model, ids, 4, **options, **script(monkeypatch, ids, [0]))
    (given,) = run.reasons("drafts_off")
    assert reason in given and not run.accepted


@pytest.mark.parametrize("act", ["draws a number", "changes the model"])
def test_what_a_streamer_does_between_accepted_tokens_counts(one_backend, monkeypatch, act):
    original, _ = model_of("recurrent", one_backend.device)
    ids = prompt(one_backend.device)

    def run(options, acts=True):
        model = copy.deepcopy(original)

        def then(index):
            if acts and index == 4 and act == "draws a number":
                torch.rand(3, device=ids.device)
            elif acts and index == 4:
                model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))

        torch.manual_seed(1)
        return generate(model, ids, 10, do_sample=True, streamer=Streamer(then), **options)

    undisturbed = run({}, acts=False).output.sequences
    plain = run({}).output
    assert not torch.equal(plain.sequences, undisturbed)
    drafted = run(script(monkeypatch, undisturbed, [7]))
    assert drafted.accepted[0] == 2
    assert_same_output(drafted.output, plain)


def test_a_rejected_token_that_overflows_spoils_nothing(one_backend, monkeypatch):
    model, _ = model_of("paged", one_backend.device)
    ids = prompt(one_backend.device).clamp(min=4)
    options = {"suppress_tokens": [2, 3]}
    plain = generate(model, ids, 6, **options).output
    model.model.embed_tokens.weight[2] = torch.inf
    run = generate(model, ids, 6, **options, **script(monkeypatch, plain.sequences, [2]))
    assert "not finite" in run.reasons("drafts_off")[0]
    assert_same_output(run.output, plain)


def test_drafts_stop_short_of_longropes_switch(one_backend, monkeypatch):
    factors = {"short_factor": [1.0] * 32, "long_factor": [3.0] * 32, "original_max_position_embeddings": 12}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, **factors}
    model, _ = pair("Llama", one_backend.device, F16, rope_parameters=rope, max_position_embeddings=48)
    ids = prompt(one_backend.device)
    plain = model.generate(ids, max_new_tokens=12, return_dict_in_generate=True, output_logits=True, output_scores=True)
    with vllm_rocm.trace() as calls:
        options = script(monkeypatch, plain.sequences, [7]) | {"output_logits": True, "output_scores": True}
        output = model.generate(ids, max_new_tokens=12, return_dict_in_generate=True, **options)
    assert next(call.reason for call in calls if call.op == "drafts_checked") == "4 from a script"
    assert_same_output(output, plain)


def test_an_interrupted_trial_leaves_a_users_cache_true(one_backend, monkeypatch):
    model, _ = model_of("recurrent", one_backend.device)
    ids = prompt(one_backend.device)
    plain = generate(model, ids, 9, **COUNTING).output
    cache = transformers.DynamicCache(config=model.config)
    waits = iter(range(9))
    finish = Reader.finish

    def interrupted(self):
        if next(waits) == 2:
            raise KeyboardInterrupt
        return finish(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Reader, "finish", interrupted)
        generate(model, ids, 9, **COUNTING, cache=cache, **script(patch, plain.sequences, [2]))
    assert cache.get_seq_length() == 13  # The card had accepted that pass's tokens too.
    rest = generate(model, plain.sequences[:, :14], 2, **COUNTING, cache=cache).output
    assert torch.equal(rest.sequences, plain.sequences)
    assert_same_cache(cache, plain.cache)


@pytest.mark.parametrize("place", ["the wait", "the streamer"])
def test_an_interrupted_cache_holds_no_token_that_was_not_streamed(one_backend, monkeypatch, place):
    model, _ = model_of("recurrent", one_backend.device)
    ids = prompt(one_backend.device)
    text = generate(model, ids, 20, **COUNTING).output.sequences
    streamer = transformers.TextIteratorStreamer(numbers_tokenizer(), skip_prompt=True)
    owner, name = (Reader, "finish") if place == "the wait" else (streamer.tokenizer, "decode")
    calls = itertools.count()
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        generate(model, ids, 20, cache=cache, streamer=streamer, **COUNTING, **script(monkeypatch, text, [7]))
    assert len(streamer.token_cache) > 2 and cache.get_seq_length() < 7 + len(streamer.token_cache)


def test_the_shorter_of_two_lengths_holds(one_backend, monkeypatch):
    model, _ = model_of("paged", one_backend.device)
    ids = prompt(one_backend.device)
    text = generate(model, ids, 9, **COUNTING).output.sequences
    criteria = [transformers.MaxLengthCriteria(length) for length in (40, 11)]
    run = generate(model, ids, 9, stopping_criteria=criteria, **COUNTING, **script(monkeypatch, text, [7]))
    assert run.accepted == [2] and run.output.sequences.shape[1] == 11


def test_rejected_drafts_leave_a_window_its_spare_places(one_backend, monkeypatch):
    model, _ = model_of("window", one_backend.device)
    ids = prompt(one_backend.device, 1, 150)
    text = generate(model, ids, 3, **COUNTING).output.sequences
    cache = generate(model, ids, 3, **COUNTING, **script(monkeypatch, text, [0])).output.cache
    cache.crop(-127)
    assert cache.get_seq_length() == 25


def test_a_recurrent_layer_that_cannot_make_a_trial_turns_drafts_off(one_backend, monkeypatch):
    model, _ = pair("Qwen3_5Text", one_backend.device, F16, linear_value_head_dim=64)
    ids = prompt(one_backend.device)
    monkeypatch.setattr("vllm_rocm._ops.core.counters.COUNTERS", 1)
    plain = generate(model, ids, 4, **COUNTING).output
    run = generate(model, ids, 4, **COUNTING, **script(monkeypatch, plain.sequences, [7]))
    assert "counters" in run.reasons("drafts_off")[0]
    assert_same_output(run.output, plain)
