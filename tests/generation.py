"""Runs `generate` on an accelerated model, and checks it against stock transformers."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.cache_utils import DummyLayer

import vllm_rocm
from tests.models import error, tiny
from vllm_rocm._transformers.settings import KEPT_DECODER

RETURN_ALL = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


class TorchLaunches(TorchDispatchMode):
    """The names of torch's ops that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aten" and not op.is_view and "empty" not in op.name() and "view" not in op.name():
            self.ops.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def pair(family="Llama", device="cpu", dtype=torch.bfloat16, **changes):
    """An accelerated model, and the stock one that it was copied from."""
    stock = tiny(family, dtype, device, **changes)
    return vllm_rocm.accelerate(copy.deepcopy(stock)), stock


def prompt(device, sequences=1, length=7):
    return torch.randint(2, 96, (sequences, length), device=device)


def workspace_of(model):
    return vars(model)[KEPT_DECODER].workspace


def by_layer(calls):
    return [call.reason for call in calls if call.op == "decode_by_layer"]


def fused_passes(calls, layers=2):
    """The prompt's and the steps'."""
    return sum(call.op in ("rope_attention", "latent_rope_and_cache") for call in calls) / layers


def fused(model, ids, new_tokens=5, prompt_passes=1, **options):
    """Fails unless the prompt and every step were fused."""
    with vllm_rocm.trace() as calls:
        output = model.generate(ids, max_new_tokens=new_tokens, **RETURN_ALL | options)
    assert not by_layer(calls), by_layer(calls)
    config = model.config.get_text_config()
    recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    layers = config.num_hidden_layers - recurrent
    # Layers that share keys run only in a prompt's last chunk.
    skipped = (prompt_passes - 1) * getattr(config, "num_kv_shared_layers", 0) / layers
    assert fused_passes(calls, layers) == len(output.logits) - 1 + prompt_passes - skipped
    return output


def logits_of(model, ids, **options):
    return torch.stack(fused(model, ids, **options).logits)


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


def _assert_same_state(got, wanted):
    if wanted is None:
        assert got is None
    elif wanted.is_floating_point():
        assert got.shape == wanted.shape and (got.float() - wanted).norm() <= 0.05 * wanted.float().norm()
    else:
        assert torch.equal(got, wanted)


def assert_same_cache(cache, exact):
    assert cache.get_seq_length() == exact.get_seq_length()
    for ours, theirs in zip(cache.layers, exact.layers, strict=True):
        if isinstance(theirs, DummyLayer):
            assert isinstance(ours, DummyLayer)
            continue
        if hasattr(theirs, "recurrent_states"):
            for name in ("conv_states", "recurrent_states"):
                for got, wanted in zip(getattr(ours, name).values(), getattr(theirs, name).values(), strict=True):
                    _assert_same_state(got, wanted)
            continue
        assert isinstance(ours, type(theirs)) and ours.get_seq_length() == theirs.get_seq_length()
        for name in ("keys", "values"):
            got, wanted = getattr(ours, name).float(), getattr(theirs, name).float()
            assert got.shape == wanted.shape
            assert ((got - wanted).norm(dim=-1) <= 0.15 * wanted.norm(dim=-1)).all()
        if hasattr(theirs, "compressed_states"):
            ours = copy.deepcopy(ours)  # Asking makes a layer a stock one.
            _assert_same_state(ours.compression_tails["indexer"], theirs.compression_tails["indexer"])
            got, wanted = (each.compressed_states["indexer"] for each in (ours, theirs))
            complete = theirs.get_seq_length() // theirs.compression_tails["indexer"].shape[1]
            assert got.shape == wanted.shape
            _assert_same_state(got[:, :complete], wanted[:, :complete])
