"""`accelerate` and `load_quantized` say once what a model won't get."""

import warnings

import pytest
import torch
from torch import nn

from tests.checkpoints import write_checkpoint
from tests.decode.cases import GEMMA4, K_AS_V
from tests.models import tiny
from vllm_rocm import accelerate, load_quantized

pytestmark = pytest.mark.filterwarnings("error:vllm_rocm")

_SLOW = "generate will run layer by layer, which is much slower than the fused decoder: "


def test_an_unknown_family_is_named_once():
    model = tiny("Helium", head_dim=32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerate(nn.Sequential(model))
        accelerate(model)
    (warning,) = caught
    assert str(warning.message) == f"vllm_rocm: {_SLOW}the fused decoder does not know the model type helium"
    assert warning.filename == __file__


def test_a_later_cause_is_named_too():
    model = accelerate(tiny("Llama"))  # It is on the CPU, and may be moved later.
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=f"{_SLOW}.*hook"):
        accelerate(model)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda model: setattr(model.generation_config, "use_cache", False), "use_cache=False"),
        (lambda model: setattr(model.generation_config, "cache_implementation", "static"), "'static'"),
        (lambda model: setattr(model, "lm_head", None), "lacks its head"),
        (lambda model: setattr(model.model, "layers", nn.ModuleList()), "no layers"),
        (lambda model: setattr(model.model.rotary_emb, "inv_freq", torch.empty(0)), "turns no part"),
    ],
)
def test_so_is_a_setting_or_a_missing_part(spoil, reason):
    model = tiny("Llama")
    spoil(model)
    with pytest.warns(UserWarning, match=f"{_SLOW}.*{reason}"):
        accelerate(model)


def test_a_model_that_does_not_generate_gets_no_notice():
    assert accelerate(tiny("Helium", head_dim=32).model)


def test_load_quantized_says_so_too(tmp_path):
    write_checkpoint(tmp_path, "awq")
    load_quantized(tmp_path)
    with pytest.warns(UserWarning, match=f"{_SLOW}the model's weights are not all float16"):
        load_quantized(tmp_path, torch.float32)


def test_heads_that_are_too_large_for_an_int8_cache():
    accelerate(tiny("Gemma4Text", **GEMMA4), kv_cache="int8")
    with pytest.warns(UserWarning, match="vllm_rocm: the layers with heads of 512 keep 16 bits"):
        accelerate(tiny("Gemma4Text", **GEMMA4 | K_AS_V), kv_cache="int8")
