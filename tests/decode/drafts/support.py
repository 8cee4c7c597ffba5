"""Drafts whose fate a test decides."""

import itertools
from typing import NamedTuple

import torch

import vllm_rocm
from tests.generation import RETURN_ALL, by_layer
from vllm_rocm._decode.drafts.drafter import Drafter, Offer
from vllm_rocm._transformers.generate.drafting import sources

CONSTANT = {"num_assistant_tokens_schedule": "constant"}

# Each token then has one successor, so no rounding can change the text. The logits are still the model's own.
COUNTING = {"sequence_bias": [[[token, 2 + (token - 1) % 94], 100.0] for token in range(2, 96)]}


class Run(NamedTuple):
    output: object
    calls: list

    def reasons(self, op):
        return [call.reason for call in self.calls if call.op == op]

    @property
    def accepted(self):
        """The tokens that each trial gained."""
        ops = "".join(call.op[5] for call in self.calls if call.op in ("drafts_checked", "draft_accepted"))
        return list(map(len, ops.split("s")[1:]))


def generate(model, ids, new_tokens, **options):
    if ids is not None:  # Or transformers would take a generated pad token for padding.
        options.setdefault("attention_mask", torch.ones_like(ids))
    with vllm_rocm.trace() as calls:
        output = model.generate(ids, max_new_tokens=new_tokens, **RETURN_ALL | options)
    assert not by_layer(calls), by_layer(calls)
    return Run(output, calls)


def script(monkeypatch, text, right, drafts=7):
    """Returns the options under which each pass drafts `text`, but for a wrong token after the next count of `right`.

    Only the last sequence of a batch gets the wrong one.
    """
    counts = itertools.cycle(right)

    class Scripted(Drafter):
        def __init__(self, *_):
            pass

        def offer(self, is_done):
            return Offer("a script", drafts, 0.0, 0.5)

        def draft(self, sequences, count, choose):
            tokens = torch.nn.functional.pad(text, (0, count), value=2)[:, sequences.shape[1] :][:, :count].clone()
            if (at := next(counts)) < count:
                tokens[-1, at] = 2 + (tokens[-1, at] == 2)
            return tokens

    monkeypatch.setattr(sources, "Lookup", Scripted)
    return CONSTANT | {"prompt_lookup_num_tokens": drafts}


def assert_same_output(output, plain):
    """A pass of several tokens may add in another order."""
    assert torch.equal(output.sequences, plain.sequences)
    for name in ("logits", "scores"):
        got, wanted = (torch.stack(getattr(each, name)) for each in (output, plain))
        assert got.shape == wanted.shape and got.dtype == wanted.dtype
        is_finite = wanted.isfinite() & got.isfinite()
        # A token at the very edge of top-p may fall on either side.
        assert (got.isfinite() != wanted.isfinite()).sum(-1).max() <= 2
        assert (got - wanted)[is_finite].norm() <= 0.01 * wanted[is_finite].norm()
