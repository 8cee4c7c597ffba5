"""What only Flash-Next's files have: the table of n-grams, the numbers of its hash, and an indexer."""

import io

import gguf
import numpy as np
import pytest
import torch

from tests.generation import prompt
from tests.transformers.checkpoint.qwen4_models import table_of
from tests.transformers.checkpoint.test_host_tables import mapped_from
from tests.transformers.gguf.cases import assert_close_logits, logits_of, source_model, with_mtp
from tests.transformers.gguf.converter import converted, tokenizer_keys
from vllm_rocm import load_quantized, trace
from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.gguf.loading import outline_of
from vllm_rocm._transformers.layers.slots import quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. (only|generate)")

_TABLE = "per_layer_token_embd.weight"


@pytest.fixture(scope="module")
def source():
    return source_model("qwen4_exp_text", vocab_size=264)


def test_the_newest_converter_joins_layers(path, source):
    contents = converted(source, joins=True)
    assert "blk.0.hc_ffn_down_inject.weight" in contents.tensors
    assert_close_logits(load_quantized(contents.write(path), torch.float32), source)
    names = quantized_weights(load_quantized(contents.quantized("Q8_0").write(path)))
    assert "model.layers.0.mlp_hyper_connection.input_mix_weight_down" in names
    assert not [name for name in names if name.endswith(("block_inject_weight", "index_qk_proj"))]


@pytest.mark.parametrize(("kind", "options"), [("IQ4_NL", {}), ("BF16", {"device_map": "auto"})])
def test_the_table_stays_in_the_file(path, source, kind, options):
    contents = converted(source).quantized(lambda name: kind if name == _TABLE else "Q8_0")
    model = load_quantized(contents.write(path), torch.float32, **options)
    values = torch.from_numpy(gguf.dequantize(*contents.tensors[_TABLE]))
    assert mapped_from(table_of(model).weight.tensors()["weight"]) == path
    assert torch.equal(table_of(model)(torch.arange(len(values))), values)
    assert table_of(outline_of(GgufFile(path))[0]).weight.nbytes == contents.tensors[_TABLE][0].nbytes
    torch.save(model, stream := io.BytesIO())
    stream.seek(0)
    assert torch.equal(logits_of(torch.load(stream, weights_only=False)), logits_of(model))


@pytest.mark.slow
def test_its_mtp_layer_drafts(one_backend, path):
    contents = converted(*with_mtp("qwen4_exp_text"), joins=True).quantized("Q8_0")
    model = load_quantized(contents.write(path), device=one_backend.device)
    ids = prompt(one_backend.device)
    with trace() as calls:
        drafted = model.generate(ids, max_new_tokens=4)
    assert {call.op for call in calls} & {"drafts_checked", "decode_by_layer", "torch"} == {"drafts_checked"}
    assert torch.equal(drafted, model.generate(ids, max_new_tokens=4, use_mtp=False))


def test_an_fp8_table_has_a_scale(path, source):
    contents = converted(source)
    codes = (64 * torch.from_numpy(contents.tensors[_TABLE])).to(torch.float8_e4m3fn)
    contents.tensors[_TABLE] = codes.view(torch.int8).numpy(), 43  # The gguf package has no name for this type.
    contents.tensors["per_layer_token_embd.scale"] = np.float32([1 / 64])
    rows = table_of(load_quantized(contents.write(path), torch.float32))(torch.arange(len(codes)))
    assert torch.equal(rows, codes.float() / 64)


def test_ngrams_end_at_their_own_token(path, source):
    contents = converted(source)
    contents.keys |= tokenizer_keys()
    model = load_quantized(contents.write(path), torch.float32)
    assert model.generation_config.eos_token_id == [source.config.eos_token_id, 262, 263]
    assert_close_logits(model, source)


def test_a_file_that_lacks_the_indexers_blocks(path, source):
    contents = converted(source)
    contents.keys["{}.attention.compress_ratios"] = [0, 0]
    with pytest.warns(UserWarning, match="takes Flash-Next's blocks of 4 tokens"):
        assert_close_logits(load_quantized(contents.write(path), torch.float32), source)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ple.head_offsets", [0, 101, 204, 500], "rows run past the 512"),
        ("ple.head_vocab_sizes", [101, 0, 107, 109], "expected integers from 1"),
        ("ple.layer_multipliers", [1.0, 3.0, 5.0], "expected integers from 0"),
        ("ple.layers", [0, 1], "expected 1 numbers"),
        ("ple.heads_per_ngram", 4096, "expected one integer from 1 to 32"),
        ("attention.compress_ratios", [2, 4], "several sizes of block"),
    ],
)
def test_keys_that_are_refused(path, source, key, value, message):
    contents = converted(source)
    contents.keys[f"{{}}.{key}"] = value
    with pytest.raises(ValueError, match=message):
        load_quantized(contents.write(path))
