"""What only Gemma 4's files have: layers that share keys, a RoPE that stops, an assistant and a tokenizer."""

import numpy as np
import pytest
import torch

from tests.generation import fused, prompt
from tests.transformers.gguf.cases import assert_close_logits, assert_same_drafts, assistant_model, source_model
from tests.transformers.gguf.converter import Contents, converted
from vllm_rocm import load_quantized, load_tokenizer, trace
from vllm_rocm._transformers.generate.drafting.request import DRAFTS_OFF

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. only")


def test_keys_that_a_layer_never_uses_are_passed_over(path):
    source = source_model("gemma4_text small")
    contents = converted(source)
    contents.tensors |= {f"blk.3.attn_{name}.weight": contents.tensors[f"blk.1.attn_{name}.weight"] for name in "kv"}
    assert_close_logits(load_quantized(contents.write(path), torch.float32), source)


def test_other_factors_of_rope_are_refused(path):
    contents = converted(source_model("gemma4_text"))
    contents.tensors["rope_freqs.weight"][3] = 2
    with pytest.raises(ValueError, match="does more than stop the last pairs"):
        load_quantized(contents.write(path))


def test_an_assistant(path):
    source = assistant_model()
    contents = converted(source)
    contents.tensors["masked_embd_centroids.weight"] = np.zeros((4, 512), np.float32)
    assert_same_drafts(load_quantized(contents.write(path), torch.float32), source)


def test_an_assistants_file_drafts_for_its_models(one_backend, tmp_path):
    model, assistant = (
        load_quantized(converted(source).quantized("Q8_0").write(tmp_path / name), device=one_backend.device)
        for name, source in (("a.gguf", source_model("gemma4_text")), ("b.gguf", assistant_model()))
    )
    ids = prompt(one_backend.device)
    with trace() as calls:
        drafted = model.generate(ids, max_new_tokens=3, assistant_model=assistant)
    assert not [call for call in calls if call.op in (DRAFTS_OFF, "decode_by_layer")]
    assert torch.equal(drafted, fused(model, ids, 3).sequences)


def test_its_tokenizer_merges_as_the_file_lists(path):
    tokens = ["<pad>", "<eos>", "<bos>", "<turn|>", "<0x21>", "\u2581", "a", "b", "ab", "\u2581a"]
    keys = {
        "model": "gemma4",
        "tokens": tokens,
        "token_type": [3, 3, 3, 3, 6, 1, 1, 1, 1, 1],
        "merges": ["\u2581 a", "a b"],
        "bos_token_id": 2,
        "add_bos_token": False,
    }
    Contents("gemma4", {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {}).write(path)
    tokenizer = load_tokenizer(path)
    ids = tokenizer("ab ab!<turn|>")["input_ids"]
    assert ids == [2, 8, 9, 7, 4, 3]
    assert tokenizer.decode(ids[1:]) == "ab ab!<turn|>"
