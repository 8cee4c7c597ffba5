"""Embeddings that hold a quantized weight, and heads that share it."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.generation import assert_as_accurate, fused, prompt
from tests.models import tiny
from tests.support import assert_exact
from vllm_rocm import Fp8Weight, Int4Weight, Mxfp4Weight, accelerate, load_quantized
from vllm_rocm._transformers.layers.embeddings import why_embedding_stays
from vllm_rocm._transformers.layers.slots import Slot

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. only")
FORMATS = {
    "int4": lambda matrix: Int4Weight.from_float(matrix, 32),
    "fp8": Fp8Weight.from_float,
    "mxfp4": Mxfp4Weight.from_float,
}


def packed_pair(family="Llama", device="cpu", tied=True, quantize=FORMATS["int4"], dtype=torch.bfloat16, **changes):
    """A model with a packed table, and a stock one with the same values."""
    stock = tiny(family, dtype, device, tie_word_embeddings=tied, **changes)
    model = copy.deepcopy(stock)
    weight = quantize(stock.model.embed_tokens.weight.half())
    stock.model.embed_tokens.weight.copy_(weight._packed().dequantize(dtype))
    for name in ("model.embed_tokens", "lm_head")[: 1 + tied]:
        Slot.named(model, name).install(weight)
    return accelerate(model), stock


def is_tied(model):
    return model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", ["Llama", "Gemma3Text"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_table_gives_the_dense_rows(one_backend, format, family, dtype):
    model, stock = packed_pair(family, one_backend.device, quantize=FORMATS[format], dtype=dtype, vocab_size=101)
    for shape in [(), (0,), (3, 50)]:
        ids = torch.randint(101, shape, device=one_backend.device)
        assert_exact(model.model.embed_tokens(ids), stock.model.embed_tokens(ids))
    assert model.half().model.embed_tokens(ids).dtype == torch.float16


@pytest.mark.parametrize("token", [-1, 101, 112])
def test_a_token_outside_the_table_is_refused(token):
    model, _ = packed_pair(vocab_size=101)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        model.model.embed_tokens(torch.tensor([token]))


@pytest.mark.parametrize(("family", "tied"), [("Llama", True), ("Qwen2", False), ("Gemma3Text", True)])
def test_the_fused_decoder_takes_a_packed_table(one_backend, family, tied):
    model, stock = packed_pair(family, one_backend.device, tied)
    assert_as_accurate(fused(model, prompt(one_backend.device), 3), stock)


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text"])
def test_copies_keep_the_tie(family):
    model, _ = packed_pair(family)
    other, _ = packed_pair(family)
    other.load_state_dict(model.state_dict())
    ids = prompt("cpu")
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.tie_weights()
        assert is_tied(twin) and isinstance(twin.lm_head.weight, Int4Weight)
        assert_exact(twin(ids).logits, model(ids).logits)


def test_tie_weights_follows_the_table():
    model, _ = packed_pair()
    model.set_output_embeddings(nn.Linear(128, 96, bias=False))
    model.tie_weights()
    assert is_tied(model) and isinstance(model.lm_head.weight, Int4Weight)
    with pytest.raises(ValueError, match="Resize the model before"):
        model.resize_token_embeddings(128)
    model.set_input_embeddings(nn.Embedding(96, 128))
    model.tie_weights()
    assert is_tied(model) and isinstance(model.lm_head, nn.Linear)


@pytest.mark.parametrize(("family", "tied"), [("Llama", True), ("Llama", False), ("Gemma3Text", True)])
def test_a_packed_table_is_saved_once(tmp_path, family, tied):
    model, _ = packed_pair(family, tied=tied)
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight_packed" in stored
    assert [name for name in stored if "lm_head" in name] == ["lm_head.weight"] * (not tied)
    loaded = load_quantized(tmp_path)
    assert is_tied(loaded) == tied == loaded.config.tie_word_embeddings
    assert loaded.all_tied_weights_keys == model.all_tied_weights_keys
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    ids = prompt("cpu")
    assert_exact(loaded.model.embed_tokens(ids), model.model.embed_tokens(ids))


def test_an_embedding_that_does_more_stays_dense():
    class Shifted(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids + 2)

    assert "Shifted" in why_embedding_stays(Shifted(8, 32))
    assert "max_norm" in why_embedding_stays(nn.Embedding(8, 32, max_norm=1.0))
