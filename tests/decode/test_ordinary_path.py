"""What the fused step can't honour takes the ordinary path, and `trace` says why."""

import functools

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import vllm_rocm
from tests.generation import RETURN_ALL, assert_as_accurate, by_layer, fused, fused_passes, pair, prompt
from tests.models import tiny


def ordinary(model, ids, reason, **options):
    with vllm_rocm.trace() as calls:
        output = model.generate(ids, max_new_tokens=4, **RETURN_ALL | options)
    (given,) = by_layer(calls)
    assert reason in given
    assert not fused_passes(calls)
    return output


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return 2 * self.base(x)


class OtherMlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        return -super().forward(x)


def _double(_, __, output):
    return 2 * output


def _replace_forward(model):
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: x


def _replace_preparation(model):
    stock = type(model).prepare_inputs_for_generation
    model.prepare_inputs_for_generation = functools.wraps(stock)(lambda *args, **kwargs: stock(model, *args, **kwargs))


CHANGES = {
    "has a forward hook": lambda model: model.model.layers[0].mlp.register_forward_hook(_double),
    "lm_head has a forward hook": lambda model: model.lm_head.register_forward_hook(_double),
    "embed_tokens has a forward hook": lambda model: model.model.embed_tokens.register_forward_hook(_double),
    "forward replaced": _replace_forward,
    "Adapter": lambda model: setattr(model, "lm_head", Adapter(model.lm_head)),
    "OtherMlp": lambda model: setattr(model.model.layers[0].mlp, "__class__", OtherMlp),
    "Identity does not run": lambda model: setattr(model.model.layers[0], "mlp", nn.Identity()),
    "Identity is not a norm": lambda model: setattr(model.model, "norm", nn.Identity()),
    "activation, ReLU,": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "the embedding is a Sequential": lambda model: setattr(
        model.model, "embed_tokens", nn.Sequential(model.model.embed_tokens)
    ),
    "not as wide": lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight[:1]),
    "attention is sdpa": lambda model: model.set_attn_implementation("sdpa"),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_a_fused_call_gives_stocks_result(one_backend, reason):
    model, stock = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    fused(model, ids, 3)
    for each in (model, stock):
        CHANGES[reason](each)
    assert_as_accurate(ordinary(model, ids, reason), stock)


def test_a_replaced_preparation(one_backend):
    model, _ = pair(device=one_backend.device)
    _replace_preparation(model)
    ordinary(model, prompt(one_backend.device), "prepare_inputs_for_generation has been replaced")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(modeling_llama, "rotate_half"), (modeling_llama.LlamaMLP, "forward"), (nn.Linear, "forward")],
    ids=["function", "class", "torch"],
)
def test_patched_code_gives_stocks_result(one_backend, monkeypatch, owner, name):
    model, stock = pair(device=one_backend.device)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *args: -original(*args)))
    assert_as_accurate(ordinary(model, prompt(one_backend.device), name), stock)


def test_a_patched_activation_gives_stocks_result(one_backend, monkeypatch):
    model, stock = pair(device=one_backend.device)
    monkeypatch.setattr(nn.functional, "silu", lambda x, inplace=False: x.tanh())
    assert_as_accurate(ordinary(model, prompt(one_backend.device), "activation"), stock)


@pytest.mark.parametrize("owner", [transformers.DynamicCache, transformers.cache_utils.DynamicLayer])
def test_a_patched_cache_gives_stocks_result(one_backend, monkeypatch, owner):
    model, stock = pair(device=one_backend.device)
    update = owner.update
    monkeypatch.setattr(owner, "update", lambda self, k, v, *args, **kwargs: update(self, k, -v, *args, **kwargs))
    assert_as_accurate(ordinary(model, prompt(one_backend.device), "update has been replaced"), stock)


def test_custom_code_under_a_known_model_type(one_backend):
    class Custom(modeling_llama.LlamaPreTrainedModel, transformers.GenerationMixin):
        def __init__(self, config):
            super().__init__(config)
            self.inner = modeling_llama.LlamaForCausalLM(config)

        def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
            return self.inner(input_ids, attention_mask, position_ids, **kwargs)

    model = Custom(tiny("Llama").config).to(one_backend.device, torch.bfloat16)
    ordinary(vllm_rocm.accelerate(model), prompt(one_backend.device), "Custom does not run")


def test_a_global_hook(one_backend):
    model, _ = pair(device=one_backend.device)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        ordinary(model, prompt(one_backend.device), "every module")


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("beam_search", {"num_beams": 2}),
        ("StaticCache", {"cache_implementation": "static", "disable_compile": True}),
        ("no cache", {"use_cache": False}),
        ("hidden states", {"output_hidden_states": True}),
    ],
)
def test_calls_that_are_not_fused(one_backend, reason, options):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    assert ordinary(model, ids, reason, **options).sequences.shape == (1, 11)
    fused(model, ids, 2)


@pytest.mark.parametrize(
    ("reason", "family", "changes"),
    [
        ("RoPE is dynamic", "Llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e2, "factor": 2.0}}),
        ("head size is 100", "Llama", {"head_dim": 100}),
        ("520", "Llama", {"head_dim": 520}),
        ("float16", "Llama", {"dtype": torch.float32}),
        ("model type phimoe", "Phimoe", {"num_local_experts": 2}),
        ("not causal", "Gemma3Text", {"use_bidirectional_attention": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:vllm_rocm")
def test_models_that_are_not_fused(one_backend, reason, family, changes):
    model, _ = pair(family, one_backend.device, **changes)
    ordinary(model, prompt(one_backend.device), reason)


def test_dropout(one_backend):
    model, _ = pair("Phi3", one_backend.device, hidden_size=256, resid_pdrop=0.5)
    ordinary(model.train(), prompt(one_backend.device), "applies dropout")


def test_33_sequences(one_backend):
    model, _ = pair(device=one_backend.device, num_hidden_layers=1)
    ordinary(model, prompt(one_backend.device, 33, 1), "33 sequences")


def test_outside_a_simulation():
    ordinary(vllm_rocm.accelerate(tiny("Llama")), prompt("cpu"), "outside simulate")


def test_a_sampling_loop_of_the_models_own(one_backend, monkeypatch):
    model, _ = pair(device=one_backend.device)
    stock = transformers.GenerationMixin._sample
    monkeypatch.setattr(transformers.GenerationMixin, "_sample", lambda *args, **kwargs: stock(*args, **kwargs))
    ordinary(model, prompt(one_backend.device), "loop of its own")
