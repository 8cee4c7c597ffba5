"""Every way of customising a model gives stock's result."""

import copy
import functools
import sys

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tests.models import error, logits_in_pieces, tiny
from tests.support import assert_exact
from vllm_rocm import Fp8Weight, Int4Weight, accelerate, trace
from vllm_rocm._transformers.layers.slots import quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
OP = "paged_flash_attention"


def assert_like_stock(model, customise):
    """`customise` is applied after `accelerate`, and must matter. Returns the calls of the accelerated model."""
    ids = torch.randint(96, (2, 7), device=model.device)
    run = lambda each: logits_in_pieces(each, ids, pieces=(5, 1, 1))  # noqa: E731
    plain = run(model)
    models = copy.deepcopy(model).float(), copy.deepcopy(model), accelerate(model)
    for each in models:
        customise(each)
    with trace() as calls:
        exact, stock, ours = map(run, models)
    assert error(plain[:, 5:], exact[:, 5:]) > 3 * error(stock[:, 5:], exact[:, 5:])
    assert error(ours[:, 5:], exact[:, 5:]) <= 1.5 * error(stock[:, 5:], exact[:, 5:])
    return calls


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_adds_a_bias_to_the_mask_at_decode(one_backend, in_place):
    def favour_the_first_key(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        if mask.shape[2] == 1:
            kwargs["attention_mask"] = mask = mask if in_place else mask.clone()
            mask[..., 0] += 4
        return args, kwargs

    def customise(model):
        model.model.layers[1].self_attn.register_forward_pre_hook(favour_the_first_key, with_kwargs=True)

    calls = assert_like_stock(tiny("Llama", device=one_backend.device, attn_implementation="eager"), customise)
    assert [call.reason for call in calls if call.op == "torch"] == ["the mask adds a bias"] * 2


def test_a_hook_that_zeroes_a_head_after_the_norm(one_backend):
    def zero_head(norm, args, output):
        return output.index_fill(1, output.new_zeros(1, dtype=torch.int64), 0)

    def customise(model):
        model.model.layers[0].self_attn.q_norm.register_forward_hook(zero_head)

    calls = assert_like_stock(tiny("Gemma3Text", device=one_backend.device), customise)
    assert sum(call.op == OP for call in calls) == 6


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_function_in_place_of_the_stock_one(one_backend, monkeypatch, implementation):
    model = tiny("Llama", device=one_backend.device, attn_implementation=implementation)
    module = sys.modules[type(model).__module__]
    stock = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, module.eager_attention_forward)

    def halved(*args, **kwargs):
        return stock(*args, **kwargs)[0] / 2, None

    def customise(_):
        if implementation == "sdpa":
            monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", halved)
        else:
            monkeypatch.setattr(module, "eager_attention_forward", halved)

    calls = assert_like_stock(model, customise)
    assert sum("another function" in call.reason for call in calls) == 6


@pytest.mark.parametrize("name", ["model.norm", "model.layers.0.mlp.up_proj", "model.layers.0.self_attn"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_replaced_forward(one_backend, monkeypatch, name, on_class):
    model = tiny("Llama", device=one_backend.device)
    kind = type(model.get_submodule(name))
    forward = kind.forward

    def doubled(self, *args, **kwargs):
        result = forward(self, *args, **kwargs)
        return (2 * result[0], None) if isinstance(result, tuple) else 2 * result

    def customise(each):
        if on_class:
            monkeypatch.setattr(kind, "forward", doubled)
        else:
            each.get_submodule(name).forward = doubled.__get__(each.get_submodule(name))

    assert_like_stock(model, customise)


@pytest.mark.parametrize("on_class", [False, True])
def test_a_replaced_helper_of_a_norm(one_backend, monkeypatch, on_class):
    model = tiny("Gemma", device=one_backend.device)
    kind = type(model.model.norm)

    def customise(each):
        if on_class:
            monkeypatch.setattr(kind, "_norm", lambda _, x: x.tanh())
        else:
            each.model.norm._norm = torch.tanh

    assert_like_stock(model, customise)


def test_a_wrapper_that_was_switched_off_during_the_probe(one_backend, monkeypatch):
    model = tiny("Mistral", device=one_backend.device)
    kind = type(type(model.model.norm).__name__, (type(model.model.norm),), {})
    forward = kind.forward
    kind.forward = functools.wraps(forward)(lambda norm, x: forward(norm, x) * getattr(norm, "factor", 1))
    model.model.norm.__class__ = kind
    assert_like_stock(model, lambda each: setattr(each.model.norm, "factor", 2))


def test_a_function_in_place_of_torchs_sdpa(one_backend, monkeypatch):
    stock = nn.functional.scaled_dot_product_attention

    def customise(_):
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda *a, **k: stock(*a, **k) / 2)

    assert_like_stock(tiny("Llama", device=one_backend.device), customise)


@pytest.mark.parametrize("on_class", [False, True])
def test_code_around_eager_attention_gets_its_weights(one_backend, on_class):
    model = tiny("Llama", device=one_backend.device, attn_implementation="eager")
    kind = type(model.model.layers[0].self_attn)

    def forward(self, *args, **kwargs):
        output, weights = kind.forward(self, *args, **kwargs)
        return output if weights is None else 2 * output, weights

    def customise(each):
        layer = each.model.layers[0].self_attn
        if on_class:
            layer.__class__ = type("Reader", (kind,), {"forward": forward})
        else:
            layer.forward = forward.__get__(layer)

    assert_like_stock(model, customise)


def test_a_changed_epsilon_and_scale(one_backend):
    def customise(model):
        model.model.norm.variance_epsilon = 3.0
        model.model.layers[0].self_attn.scaling = 0.01

    assert "torch" not in {call.op for call in assert_like_stock(tiny("Llama", device=one_backend.device), customise)}


def test_only_the_models_own_config_changes():
    model = tiny("Llama")
    sibling = type(model)(model.config)
    before = model.config.to_dict()
    assert accelerate(model).config.to_dict() == before
    assert model.config is model.model.layers[0].self_attn.config
    assert (sibling.config._attn_implementation, model.config._attn_implementation) == ("sdpa", "vllm_rocm_sdpa")


def test_choosing_another_attention_afterwards(one_backend):
    model = tiny("Llama", device=one_backend.device, attn_implementation="eager")
    ids = torch.randint(96, (1, 5), device=one_backend.device)
    expected = model(ids, output_attentions=True).attentions
    model.set_attn_implementation("sdpa")
    accelerate(model).set_attn_implementation("eager")
    torch.testing.assert_close(model(ids, output_attentions=True).attentions, expected, atol=0.03, rtol=0)


@pytest.mark.filterwarnings("ignore:vllm_rocm")
@pytest.mark.parametrize("family", ["Mamba", "Rwkv"])
def test_a_parent_that_uses_its_layers_weight(one_backend, family):
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "time_step_rank": 32, "rescale_every": 1}
    config = getattr(transformers, f"{family}Config")(**sizes)
    dense = transformers.AutoModelForCausalLM.from_config(config).to(one_backend.device).eval().requires_grad_(False)
    model = accelerate(copy.deepcopy(dense), int4=True)
    weights = quantized_weights(model)
    for name, weight in weights.items():
        dense.get_submodule(name).weight.copy_(weight._packed().dequantize(torch.float32))
    ids = torch.randint(96, (1, 5), device=one_backend.device)
    assert len(weights) >= 8
    torch.testing.assert_close(model(ids).logits, dense(ids).logits, atol=1e-3, rtol=1e-3)


def test_a_quantized_weight_is_read_only():
    weight = Int4Weight.from_float(torch.randn(8, 32), 32)
    with pytest.raises(AttributeError, match="read-only"):
        weight.mul_(2)
    with pytest.raises(TypeError, match="read-only"):
        nn.init.normal_(weight)
    with pytest.raises(TypeError, match="read-only"):
        weight[:, :4].zero_()
    with pytest.raises(TypeError, match="read-only"):
        weight.view(8, 4, 8)[:, 0] = 0
    assert type(weight.T * 2) is torch.Tensor


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_the_embeddings(one_backend, tied):
    model = accelerate(tiny("Llama", device=one_backend.device, tie_word_embeddings=tied), int4=True)
    ids = torch.randint(96, (1, 5), device=one_backend.device)
    before = model(ids).logits
    if tied:
        model.resize_token_embeddings(104, mean_resizing=False)
    else:
        with pytest.raises(ValueError, match="the head is int8"):
            model.resize_token_embeddings(104)
    with torch.no_grad():
        after = model(ids).logits
    assert after.shape[-1] == (104 if tied else 96)
    assert isinstance(model.model.embed_tokens.weight, Fp8Weight)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_exact(after[..., :96], before)
