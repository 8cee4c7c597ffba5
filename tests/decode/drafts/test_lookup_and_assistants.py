"""The sources of drafts that any model can have, and the choice of how many to take."""

import copy

import numpy as np
import pytest
import torch

import vllm_rocm
from tests.decode.cases import CASES
from tests.decode.drafts.support import CONSTANT, COUNTING, assert_same_output, generate
from tests.generation import by_layer, pair, prompt
from vllm_rocm._decode.drafts.drafter import Drafter, Offer
from vllm_rocm._decode.drafts.lookup import Lookup
from vllm_rocm._decode.drafts.planner import Planner

F16 = torch.float16


@pytest.mark.parametrize(
    ("text", "longest", "size", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 3, 6, 7, 2, 3], 4, 2, [4, 5, 9]),
        ([1, 2, 3, 4, 5, 9, 3, 6, 7, 2, 3], 1, 1, [6, 7, 2]),
        ([1, 2, 8, 1, 2, 9, 0, 1, 2], 4, 2, [9, 0, 1]),
        ([7, 5, 6, 5, 6], 4, 2, [5, 6, 5]),
        ([3, 3, 3, 3, 3, 3], 4, 4, [3, 3, 3]),
        ([0xD800, 0xDC00, 1 << 19, -200, 0xD800], 4, 1, [0xDC00, 99_999, 0]),
    ],
    ids=["longest", "limited", "latest", "periodic", "constant", "odd tokens"],
)
def test_lookup_drafts_what_followed_the_longest_match(text, longest, size, drafts):
    ids = torch.tensor([text])
    lookup = Lookup(ids[:, :-1], 7, longest, 100_000)
    lookup.note_tokens(ids[:, -1:].tolist())
    assert lookup.offer([False]).name == f"a match of {size}"
    assert lookup.draft(ids, 3, None).tolist() == [drafts]


def test_lookup_needs_a_match_in_every_sequence_that_goes_on():
    lookup = Lookup(torch.tensor([[1, 2, 1], [1, 2, 3]]), 7, 4, 9)
    assert lookup.offer([False, False]) is None
    assert lookup.offer([False, True]).name == "a match of 1"


@pytest.mark.parametrize("case", ["llama", "qwen3_5_text"])
def test_lookup_speeds_a_text_that_repeats(one_backend, case):
    model, _ = pair(CASES[case][0], one_backend.device, F16)
    ids = prompt(one_backend.device)
    cycle = {"sequence_bias": [[[token, 2 + (token + 1) % 5], 50.0] for token in range(1, 96)]}
    run = generate(model, ids, 40, prompt_lookup_num_tokens=10, **cycle)
    assert_same_output(run.output, generate(model, ids, 40, **cycle).output)
    assert max(run.accepted) == 7 and sum(run.accepted) >= 20


def test_lookup_that_is_never_right_checks_next_to_nothing(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = torch.randperm(96, device=one_backend.device)[None]
    assert len(generate(model, ids, 30, prompt_lookup_num_tokens=7, no_repeat_ngram_size=2).accepted) <= 1


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "repetition_penalty": 1.5, "top_p": 0.8}], ids=str)
@pytest.mark.parametrize("case", ["mistral", "qwen2", "qwen3_5_text", "deepseek_v3"])
def test_an_assistant_that_is_the_model_is_always_right(one_backend, case, sampling):
    family, changes = CASES[case]
    model, _ = pair(family, one_backend.device, F16, **changes)
    ids = prompt(one_backend.device, 2)
    options = sampling | {"attention_mask": (torch.arange(7) >= torch.tensor([[0], [3]])).to(ids)}
    torch.manual_seed(0)
    plain = generate(model, ids, 13, **options).output
    torch.manual_seed(0)
    run = generate(model, ids, 13, assistant_model=model, num_assistant_tokens=3, **CONSTANT, **options)
    assert run.accepted == [3, 3, 3]
    assert_same_output(run.output, plain)


def test_a_recurrent_assistant_forgets_its_rejected_drafts(one_backend):
    """Its drafts after a rejection must be those that it would give for that text alone."""
    model, _ = pair("Qwen3_5Text", one_backend.device, F16)
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight += 0.03 * torch.randn_like(assistant.lm_head.weight)
    run = generate(model, prompt(one_backend.device), 24, assistant_model=assistant, num_assistant_tokens=3, **CONSTANT)
    text = run.output.sequences
    length = 8
    for accepted in run.accepted[:-1]:
        alone = generate(assistant, text[:, :length], 3).output.sequences[0, length:]
        assert (alone == text[0, length : length + 3]).cumprod(0).sum() == accepted
        length += accepted + 1
    assert 0 in run.accepted[:-2] and max(run.accepted) > 1


def test_an_assistant_after_a_cached_turn(one_backend):
    model, _ = pair(device=one_backend.device, dtype=F16)
    first = generate(model, prompt(one_backend.device), 3).output
    options = CONSTANT | {"assistant_model": copy.deepcopy(model), "num_assistant_tokens": 20}
    assert generate(model, first.sequences, 9, cache=first.cache, **options).accepted == [7]


def test_an_assistant_that_cannot_be_fused_is_named(one_backend):
    model, stock = pair(device=one_backend.device)
    with pytest.warns(UserWarning, match="the assistant does not draft. It must be accelerated"):
        assert generate(model, prompt(one_backend.device), 3, assistant_model=stock).reasons("drafts_off")


def test_a_kind_of_drafting_of_transformers_own_counts_only_where_it_would_draft(one_backend):
    model, _ = pair(device=one_backend.device)
    generate(model, prompt(one_backend.device), 2, assistant_ensemble_weight=0.5)
    with vllm_rocm.trace() as calls:
        model.generate(prompt(one_backend.device), max_new_tokens=3, assistant_early_exit=1)
    assert "assistant_early_exit" in by_layer(calls)[0]


def test_an_assistant_of_another_family_is_left_to_transformers(one_backend):
    model, _ = pair(device=one_backend.device)
    with vllm_rocm.trace() as calls:
        model.generate(prompt(one_backend.device), max_new_tokens=3, assistant_model=pair("Gemma", model.device)[1])
    assert "does not know the assistant's model type gemma" in by_layer(calls)[0]


@pytest.mark.parametrize(
    "options",
    [{"prompt_lookup_num_tokens": 0}, {"prompt_lookup_num_tokens": "3"}, {"max_matching_ngram_size": -1}],
    ids=str,
)
def test_bad_numbers_are_refused(one_backend, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is .*; expected an integer from 1 up"):
        pair(device=one_backend.device)[0].generate(
            prompt(one_backend.device), **{"prompt_lookup_num_tokens": 3} | options
        )


def test_several_returned_sequences_and_numbers_of_numpys(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = torch.tensor([[5, 6, 7, 8, 5]], device=one_backend.device)
    options = {"prompt_lookup_num_tokens": np.int64(2), "max_matching_ngram_size": 0, "num_return_sequences": 2}
    run = generate(model, ids, 4, do_sample=True, **options, **CONSTANT, **COUNTING)
    assert run.accepted == [2] and len(run.output.sequences) == 2


class Costs:
    def __init__(self, row):
        self.row = row

    def of_a_trial(self, sequences, drafts):
        return 1.08 + self.row * drafts


class Paid(Drafter):
    def offer(self, is_done):
        return Offer("a model", 7, 0.05, 0.6)

    def draft(self, sequences, count, choose):
        raise NotImplementedError


def cost_of_a_token(acceptance_at, row, tokens=3000):
    """Under the planner's own costs."""
    costs = Costs(row)
    planner = Planner([Paid()], costs, 1, is_constant=False)
    made = spent = 0
    while made < tokens:
        if (plan := planner.plan([False], 7)) is None:
            planner.note_step([0])
            made, spent = made + 1, spent + 1
            continue
        accepted = int((torch.rand(plan.drafts) < acceptance_at(made)).cumprod(0).sum())
        planner.note_trial(plan, accepted)
        made, spent = made + 1 + accepted, spent + costs.of_a_trial(1, plan.drafts) + 0.05 * plan.drafts
    return spent / made


@pytest.mark.parametrize("row", [0.02, 0.25], ids=["dense", "experts"])
@pytest.mark.parametrize("acceptance", [0.0, 0.2, 0.5, 0.7, 0.95])
def test_the_planner_comes_near_the_best_fixed_number_of_drafts(acceptance, row):
    fixed = ((1.08 + (row + 0.05) * k) / sum(acceptance**i for i in range(k + 1)) for k in range(1, 8))
    assert cost_of_a_token(lambda _: acceptance, row) <= 1.1 * min(1, *fixed)


def test_the_planner_returns_to_drafts_when_they_get_better():
    assert cost_of_a_token(lambda made: 0.9 * (made > 1000), 0.02) < 0.65
