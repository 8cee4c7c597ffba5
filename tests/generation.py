"""Runs `generate` on an accelerated model, and checks it against stock transformers."""

import copy

import torch

import vllm_rocm
from tests.models import error, tiny

RETURN_ALL = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def pair(family="Llama", device="cpu", dtype=torch.bfloat16, **changes):
    """An accelerated model, and the stock one that it was copied from."""
    stock = tiny(family, dtype, device, **changes)
    return vllm_rocm.accelerate(copy.deepcopy(stock)), stock


def prompt(device, sequences=1, length=7):
    return torch.randint(2, 96, (sequences, length), device=device)


def by_layer(calls):
    return [call.reason for call in calls if call.op == "decode_by_layer"]


def fused_steps(calls, layers=2):
    return sum(call.op in ("rope_attention", "latent_rope_and_cache") for call in calls) / layers


def fused(model, ids, new_tokens=5, **options):
    """Fails unless every step after the prefill was fused."""
    with vllm_rocm.trace() as calls:
        output = model.generate(ids, max_new_tokens=new_tokens, **RETURN_ALL | options)
    assert not by_layer(calls), by_layer(calls)
    config = model.config.get_text_config()
    recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    assert fused_steps(calls, config.num_hidden_layers - recurrent) == len(output.logits) - 1
    return output


def forced(stock, output, **options):
    """Stock's own `generate`, made to choose the tokens of `output`."""
    sequences = output.sequences
    steps = len(output.logits)

    def choose(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, sequences[:, ids.shape[1], None], 0.0)

    ids = sequences[:, :-steps]
    return stock.generate(ids, max_new_tokens=steps, logits_processor=[choose], **RETURN_ALL | options)


def assert_as_accurate(output, stock, **options):
    """The logits' error against fp32 is within 1.5 times stock's. Returns the fp32 run."""
    exact = forced(copy.deepcopy(stock).float(), output, **options)
    theirs = forced(stock, output, **options)
    ours, theirs, wanted = (torch.stack(one.logits) for one in (output, theirs, exact))
    assert error(ours, wanted) <= 1.5 * error(theirs, wanted)
    return exact


def assert_same_cache(cache, exact):
    assert cache.get_seq_length() == exact.get_seq_length()
    for ours, theirs in zip(cache.layers, exact.layers, strict=True):
        if hasattr(theirs, "recurrent_states"):
            for name in ("conv_states", "recurrent_states"):
                got, wanted = getattr(ours, name)[0].float(), getattr(theirs, name)[0]
                assert got.shape == wanted.shape and (got - wanted).norm() <= 0.05 * wanted.norm()
            continue
        assert (type(ours), ours.get_seq_length()) == (type(theirs), theirs.get_seq_length())
        for name in ("keys", "values"):
            got, wanted = getattr(ours, name).float(), getattr(theirs, name).float()
            assert got.shape == wanted.shape
            assert ((got - wanted).norm(dim=-1) <= 0.15 * wanted.norm(dim=-1)).all()
