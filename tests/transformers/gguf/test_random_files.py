"""The files that benchmarks/ writes for timing. tests/writers/ has llama.cpp run them."""

import gguf
import numpy as np
import pytest
import torch

from benchmarks import whole_models
from benchmarks.random_gguf import RECIPES, random_blocks, write_random_gguf
from tests.generation import fused
from vllm_rocm import load_quantized, load_tokenizer
from vllm_rocm._transformers.checkpoint import skipped
from vllm_rocm._transformers.layers.slots import dense_slots
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES

_SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
_FEW = {"num_experts": 16, "moe_intermediate_size": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 4}


def small_config(shape, layers=4):
    config = whole_models.config_of(shape, layers)
    config.update({key: value for key, value in (_SMALL | _FEW).items() if hasattr(config, key)})
    return config


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_random_blocks_are_like_a_models_weights(name):
    kind = gguf.GGMLQuantizationType[name]
    values = gguf.dequantize(random_blocks(kind, (64, 1024), np.random.default_rng(0)), kind)
    assert abs(values.mean()) < 0.002 and 0.013 < values.std() < 0.03


@pytest.mark.filterwarnings("ignore:vllm_rocm.*widened")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", whole_models.MODELS)
def test_each_shape_runs_packed_and_fused(one_backend, path, shape, recipe):
    has_mtp = "3.5" in shape
    write_random_gguf(path, small_config(shape), recipe, mtp=has_mtp, tokenizer=True)
    model = load_quantized(path, device=one_backend.device)
    assert not dense_slots(model) and ("mtp.fc" in skipped.kept_by(model).weights) == has_mtp
    ids = load_tokenizer(path)("ab cd<|im_end|>", return_tensors="pt")["input_ids"]
    assert ids.shape == (1, 4) and ids[0, -1] in torch.tensor(model.generation_config.eos_token_id)
    assert torch.stack(fused(model, ids.to(one_backend.device), 2).logits).isfinite().all()
