"""Gemma 4's assistant, held to transformers' own."""

import copy

import pytest
import torch
import transformers

import vllm_rocm
from tests.decode.cases import GEMMA4, GEMMA4_SMALL
from tests.decode.drafts.support import CONSTANT, COUNTING, assert_same_output, generate
from tests.generation import pair, prompt
from tests.models import EXTRAS, SIZES, with_lively_weights

F16 = torch.float16
WIDE = {"sliding_window": 64}  # transformers shows the assistant one key less or more, as its last pass was wide.
THREE = CONSTANT | {"num_assistant_tokens": 3}


def assistant_of(device, text=None, family="Gemma4", **changes):
    own = {"hidden_size": 64, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2}
    text = SIZES | EXTRAS["Gemma4Text"] | GEMMA4 | WIDE | own | (text or {})
    config = getattr(transformers, f"{family}AssistantConfig")(
        text_config=text, **{"backbone_hidden_size": 128} | changes
    )
    assistant = with_lively_weights(getattr(transformers, f"{family}AssistantForCausalLM")(config))
    if config.use_ordered_embeddings:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(96))
    return assistant.to(device, F16).eval().requires_grad_(False)


def their_logits(stock, assistant, text, count):
    """Of the draft that follows `text`, whose last `count` tokens are drafts too."""
    length = text.shape[1] - count - 1
    output = stock.model(text[:, :length], return_shared_kv_states=True)
    hidden = output.last_hidden_state[:, -1:]
    for token in text[:, length:].split(1, 1):
        inputs = torch.cat([stock.model.embed_tokens(token), hidden], -1)
        position = torch.tensor([[length]])
        result = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=output.shared_kv_states)
        hidden = result.last_hidden_state
    return result.logits[0, 0]


@pytest.mark.parametrize("is_small", [False, True], ids=["whole head", "shared layers and clusters"])
def test_its_logits_are_those_of_transformers_assistant(one_backend, drafted, is_small):
    model, stock = pair("Gemma4Text", one_backend.device, F16, **GEMMA4 | WIDE | (GEMMA4_SMALL if is_small else {}))
    clusters = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3}
    theirs = assistant_of(one_backend.device, **clusters if is_small else {})
    ids = prompt(one_backend.device, 2)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    options = COUNTING | {"attention_mask": mask}
    run = generate(model, ids, 6, assistant_model=vllm_rocm.accelerate(copy.deepcopy(theirs)), **THREE, **options)
    assert not run.reasons("torch") and (is_small or max(run.accepted) > 1)
    assert_same_output(run.output, generate(model, ids, 6, **options).output)
    assert {count for _, count, _ in drafted} == {0, 1, 2}
    for texts, count, logits in drafted:
        for text, got, first in zip(texts, logits, (0, 2), strict=True):
            wanted = their_logits(stock.float().cpu(), theirs.float().cpu(), text[None, first:], count)
            is_kept = wanted > wanted.min() if is_small else wanted.isfinite()
            assert torch.equal(got.isfinite(), is_kept)
            assert (got - wanted)[is_kept].norm() <= 0.02 * wanted[is_kept].norm()


def test_it_follows_a_cache_that_grows(one_backend, monkeypatch, drafted):
    monkeypatch.setattr("vllm_rocm._decode.cache.model_cache._MAX_GROWTH", 3)
    model, stock = pair("Gemma4UnifiedText", one_backend.device, F16, **GEMMA4 | WIDE)
    theirs = assistant_of(one_backend.device, family="Gemma4Unified")
    assistant = vllm_rocm.accelerate(copy.deepcopy(theirs))
    generate(model, prompt(one_backend.device), 20, assistant_model=assistant, **THREE, **COUNTING)
    text, count, logits = drafted[-1]
    wanted = their_logits(stock.float().cpu(), theirs.float().cpu(), text, count)
    assert text.shape[1] > 20 and (logits[0] - wanted).norm() <= 0.02 * wanted.norm()


@pytest.mark.parametrize(
    ("text", "changes", "reason"),
    [({}, {"backbone_hidden_size": 64}, "another kind, width"), ({"head_dim": 32}, {}, "its heads or its window")],
)
def test_an_assistant_of_another_model_does_not_draft(one_backend, text, changes, reason):
    model, _ = pair("Gemma4Text", one_backend.device, F16, **GEMMA4 | WIDE)
    assistant = vllm_rocm.accelerate(assistant_of(one_backend.device, text, **changes))
    with pytest.warns(UserWarning, match=reason):
        assert not generate(model, prompt(one_backend.device), 3, assistant_model=assistant).accepted
